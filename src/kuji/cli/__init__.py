"""The `kuji` command: arguments and output. Its heavy imports are lazy, so that `--help` is fast.

Every command, argument and option declares its name, so that no Python name is part of the interface.
"""

import atexit
import copy
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from kuji.cli import (
    arms,
    assign,
    compilation,
    create,
    evaluate,
    imports,
    maintenance,
    phases,
    plan,
    report,
    reward,
    serve,
    simulate,
    split,
    target,
    update,
)
from kuji.errors import KujiError
from kuji.version import VERSION
lazy from kuji.cli.terminal import escape_control_characters

_COMMANDS_BY_SECTION: dict[str, dict[str, Callable[..., None]]] = {
    "Plan and analyse": {
        "plan": cast(Callable[..., None], plan.plan_test),  # or mypy expects its signature of every command
        "simulate": simulate.simulate_policies,
        "split": split.split_traffic,
        "report": report.report_verdict,
        "evaluate": evaluate.evaluate_targets,
        "target": target.learn_rules,
    },
    "Run an experiment": {
        "create": create.create_experiment,
        "assign": assign.assign_recipients,
        "reward": reward.import_rewards,
        "cancel": reward.import_cancellations,
        "serve": serve.run_server,
        "keys": serve.rotate_keys,
        "compile": compilation.compile_engine,
    },
    "Change an experiment": {
        "update": update.update_settings,
        "changes": update.list_changes,
        "add-arm": arms.add_arm,
        "update-arm": arms.update_arm,
        "retire-arm": arms.retire_arm,
        "resume-arm": arms.resume_arm,
        "cap": arms.set_cap,
        "pause": phases.pause_experiment,
        "resume": phases.resume_experiment,
        "finish": phases.finish_experiment,
    },
    "Manage the data": {
        "list": maintenance.list_experiments,
        "imports": imports.list_imports,
        "undo": imports.undo_import,
        "export": maintenance.export_log,
        "erase": maintenance.erase_units,
        "rebuild": maintenance.rebuild_model,
        "backup": maintenance.back_up_database,
        "delete": maintenance.delete_experiment,
    },
}
_NAME_WIDTH, _SUMMARY_WIDTH = 10, 80
_USAGE_ERROR_STATUS = 2
_SHORT_COMMANDS = ("plan", "split", "report", "evaluate", "target")
_GC_ALLOCATION_THRESHOLD = 500_000


class _SectionedGroup(TyperGroup):
    """Lists the commands by section. Typer does that only in its Rich help, which is slow to load."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, commands in _COMMANDS_BY_SECTION.items():
            with formatter.section(title):
                formatter.write_dl(
                    (name.ljust(_NAME_WIDTH), self.commands[name].get_short_help_str(_SUMMARY_WIDTH))
                    for name in commands
                )


class _StrictCommand(TyperCommand):
    """Rejects different values for an option that takes one. Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        options = [
            copy.copy(each) for each in self.params if isinstance(each, TyperOption) and not each.multiple
        ]
        for option in options:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        values_by_name, _, _ = parser.parse_args(args.copy())
        for option in options:
            values = list(dict.fromkeys(values_by_name.get(option.name or "") or ()))
            if len(values) > 1 and option.is_flag:
                raise KujiError(f"give {option.opts[0]} or {option.secondary_opts[0]}, and not both")
            if len(values) > 1:
                raise KujiError(
                    f"{option.opts[0]} takes one value, but got {' and '.join(map(repr, values))}"
                )
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_SectionedGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for section in _COMMANDS_BY_SECTION.values():
    for command_name, command_function in section.items():
        app.command(command_name, cls=_StrictCommand)(command_function)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kuji {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Multi-armed and contextual bandits: simulate before launch, decide live, find out what won."""


def _reduce_garbage_collection() -> None:
    """Collections during the imports and at exit would take a fifth of a short command's time."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)


def main(arguments: list[str] | None = None) -> int:
    """Run a command, by default from `sys.argv`, and return its exit status.

    Invalid input gets one line on standard error and the status 2.
    """
    if arguments is None:
        arguments = sys.argv[1:]
        if arguments and arguments[0] in _SHORT_COMMANDS:
            _reduce_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an arm's name may not fit the terminal's encoding
    try:
        return int(app(arguments or ["--help"], prog_name="kuji", standalone_mode=False) or 0)
    except (KujiError, typer.TyperException) as error:
        message = str(error) if isinstance(error, KujiError) else error.format_message()
        print(f"kuji: {escape_control_characters(' '.join(message.splitlines()))}", file=sys.stderr)
        return _USAGE_ERROR_STATUS
