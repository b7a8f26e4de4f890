"""An artifact's folder and manifest, in every format version."""
