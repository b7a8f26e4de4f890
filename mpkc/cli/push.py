import logging

import click

from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.on_hub import upload_artifact
from runtime_loader.checkpoint.checkpoint import HUB_ID
from runtime_loader.errors import UsageError

logger = logging.getLogger("mpkc")


@click.command()
@click.argument("out")
@click.argument("repo_id")
def push(out: str, repo_id: str) -> None:
    """Upload the artifact in OUT to the Hub.

    Commands then take REPO_ID in place of OUT. A new repository is private.
    """
    if not HUB_ID.fullmatch(repo_id):
        raise UsageError(f"{repo_id!r} is not a Hub id. Give one such as 'your-name/qwen3-8b-h100'.")
    artifact = open_artifact(out)
    artifact.check_files(hash_weights=True)
    manifest = artifact.manifest
    for source in (manifest.source, manifest.drafter and manifest.drafter.source):
        if source and source.kind == "folder":
            logger.warning(
                "The weights are not uploaded, and other machines will look for them in %s. "
                "To avoid that, build from a Hub id or with --bundle-weights.",
                source,
            )
    click.echo(upload_artifact(artifact.folder, list(manifest.files), repo_id))
