"""The `rpn` command. Its subcommands import the library only when they run, so that help is instant."""

import logging
import signal
import sys
import threading
from typing import Any

import click

import rpn_cli
from rpn_cli.cli.check import check
from rpn_cli.cli.convert import convert
from rpn_cli.cli.demo import demo
from rpn_cli.cli.eval_recall import eval_recall
from rpn_cli.cli.export_proposals import export_proposals
from rpn_cli.cli.flags import replace_keywords_with_flags
from rpn_cli.cli.recipe import recipe
from rpn_cli.cli.train import train
from rpn_cli.errors import RpnError, is_out_of_memory
from rpn_cli.report.tables import escape_control_characters
from rpn_cli.runtime.launch import is_main_process

_OUT_OF_MEMORY = (
    "Out of memory. Process fewer images at once (a higher --accumulate in `train`, where --resume keeps the progress; "
    "a lower --batch-size elsewhere), or use a smaller --size or --tile."
)
_WORKER_DIED = (
    "A data loader worker died, most likely for lack of memory or shared memory. Give it more "
    "(docker run --shm-size 8g) or use fewer --workers, and add --resume."
)


class _ErrorReportingGroup(click.Group):
    """Reports user errors and out-of-memory errors as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (RpnError, OSError) as error:
            raise click.ClickException(escape_control_characters(replace_keywords_with_flags(str(error)))) from error
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise click.ClickException(_OUT_OF_MEMORY) from error
            if "DataLoader worker" in str(error) or "shared memory" in str(error):
                raise click.ClickException(_WORKER_DIED) from error
            raise


class _ProgressBarLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from rpn_cli.progress import ProgressBar

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        ProgressBar.write(
            prefix + escape_control_characters(replace_keywords_with_flags(record.getMessage())), file=sys.stderr
        )


def _install_sigterm_handler(context: click.Context) -> None:
    """Raise SystemExit on SIGTERM. The default action skips cleanup, which would leave a partial file."""
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, lambda signal_number, _frame: sys.exit(128 + signal_number))
        context.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))


@click.group(
    cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(rpn_cli.__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Train a Region Proposal Network, measure its recall and export its proposals."""
    logger = logging.getLogger("rpn_cli")
    logger.handlers = [_ProgressBarLogHandler()]
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    _install_sigterm_handler(context)


for command in (train, eval_recall, export_proposals, convert, check, recipe, demo):
    main.add_command(command)
