"""The files of a pipeline, as a workspace is told of them."""

from pathlib import Path

from loomfile.spec.pipeline import Pipeline
from loomfile.workspace.base import OwnFiles


def own_files(pipeline: Pipeline, rehearsal: Path | None = None) -> OwnFiles:
    return OwnFiles([*pipeline.own_files, *filter(None, [rehearsal])], pipeline.prompt_files, pipeline.included_files)
