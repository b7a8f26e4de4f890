import click
from rich.console import Console
from rich.table import Table

from mpkc.targets.target import CONFIGS, load_target, target_names
from runtime_loader.support.progress import format_bytes

_HERE = "here"


@click.command()
@click.argument("name", required=False, metavar="[NAME]", type=click.Choice([*target_names(), _HERE], False))
def targets(name: str | None) -> None:
    """List the GPUs that mpkc builds for, or print the target file of one. NAME may be `here`, for this GPU."""
    if name == _HERE:
        from mpkc.pipeline.target_selection import target_here

        target = target_here()
        click.echo(f"# Save this as {target.name}.toml: a tuning goes by that name.\n{target.as_file()}", nl=False)
        return
    if name:
        click.echo((CONFIGS / "targets" / f"{name}.toml").read_text(encoding="utf-8"), nl=False)
        return
    table = Table("Target", "Code", "SMs", "Shared", "Memory", "Ring", "Prefill", "Has run", box=None, pad_edge=False)
    for target in sorted(map(load_target, target_names()), key=lambda target: target.compute_capability):
        table.add_row(
            target.name,
            target.architecture,
            str(target.sms),
            f"{target.shared_bytes // 1024} KiB",
            format_bytes(target.memory_bytes),
            "bulk" if target.bulk_copies else "cp.async",
            "wgmma" if target.wgmma else "mma.sync",
            "yes" if target.has_run else "no",
        )
    Console(width=100).print(table)
    click.echo("'Has run' is for the real card, with --gpus 1. No target has run with more.")
