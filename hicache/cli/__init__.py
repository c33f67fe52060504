"""The `hicache` command. Nothing slow is imported until a command runs."""

from typing import Any

import typer
from typer.core import TyperGroup

from hicache.cli import bench, cache, models, plan, serve
from hicache.errors import HicacheError


class _OneLineErrors(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except HicacheError as error:
            typer.echo(f"hicache: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_OneLineErrors,
    help="A tiered KV-cache inference engine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
serve.register(app)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")
app.command()(plan.plan)
app.command()(models.save_sharded_state)
