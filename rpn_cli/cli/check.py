"""`rpn check`"""

import json
from typing import Any

import click

import rpn_cli
from rpn_cli.cli import options as shared
from rpn_cli.cli.flags import replace_keywords_with_flags
from rpn_cli.cli.options import add_data_options


@shared.create_command("Find what is wrong with a dataset.", example="rpn check data.yaml --size 320")
@click.argument("data", type=shared.DATA, nargs=-1, required=True)
@shared.json_option
@add_data_options
@shared.recipe_option
@shared.setting_options
@shared.workers_option
def check(as_json: bool, **options: Any) -> None:
    """Find what is wrong with a dataset, and whether the anchors suit its objects.

    DATA is a YOLO data.yaml, a label file or a directory (COCO, YOLO, VOC, LabelMe, CVAT, Label Studio), or images.

    Exits with 1 when training would reject the data, or skip a corrupt image.
    """
    from rpn_cli.report.data_report import format_data_report

    report = rpn_cli.check(**options)
    for finding in report["findings"]:
        finding["message"] = replace_keywords_with_flags(finding["message"])
    click.echo(json.dumps(report, indent=1) if as_json else format_data_report(report))
    raise SystemExit(0 if report["ok"] else 1)
