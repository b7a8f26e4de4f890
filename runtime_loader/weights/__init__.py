"""Where weights come from, and how they lie on the device."""
