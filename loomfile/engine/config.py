"""What is fixed for a whole command: the pipeline, its vars and environment, its limits, and the selected stages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from loomfile.engine.selection import Selection
from loomfile.model.secrets import SECRET_LENGTH, secrets_in
from loomfile.spec.pipeline import Pipeline
from loomfile.spec.settings import Limits, WorkspaceSettings, file_env, given_variables, run_limits, workspace_settings
from loomfile.spec.variables import load_env_files
from loomfile.state.masks import hide_secrets
from loomfile.state.project import Project
from loomfile.workspace.git import inherited_environment


@dataclass(frozen=True)
class RunConfig:
    """The properties that render templates do so when first read, and may raise TemplateError."""

    pipeline: Pipeline
    project: Project
    env_files: Mapping[str, str]
    env: Mapping[str, str]  # inherited, with those of `env_file`
    variables: Mapping[str, Any]
    selection: Selection
    fail_fast: bool = False

    @classmethod
    def load(
        cls,
        pipeline: Pipeline,
        project: Project,
        selection: Selection | None = None,
        *,
        fail_fast: bool = False,
    ) -> "RunConfig":
        """Reads the environment. The vars' defaults may use that, so they are added afterwards, by `with_vars`."""
        env_files = load_env_files(pipeline)
        env = inherited_environment() | env_files
        hide_secrets(secrets_in(env, pipeline.secret_names))
        return cls(pipeline, project, env_files, env, {}, selection or Selection(pipeline), fail_fast)

    def with_vars(self, values: Mapping[str, Any]) -> "RunConfig":
        return replace(self, variables=values)

    def _names(self, env: Mapping[str, str]) -> dict[str, Any]:
        return {"vars": self.variables, "env": env, "__file__": lambda text: str(self.project.blobs.shown_path(text))}

    @cached_property
    def file_env(self) -> dict[str, str | None]:
        """The pipeline's top-level `env`."""
        return file_env(self.pipeline.graph.source, self._names(self.env))

    @cached_property
    def withheld(self) -> frozenset[str]:
        return frozenset(name for name, value in self.file_env.items() if value is None)

    @cached_property
    def names(self) -> dict[str, Any]:
        """What a template outside the stages sees."""
        return self._names({**self.env, **given_variables(self.file_env)})

    @cached_property
    def workspace(self) -> WorkspaceSettings:
        return workspace_settings(self.pipeline, self.names)

    @cached_property
    def limits(self) -> Limits:
        return run_limits(self.pipeline, self._names(self.env))

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """Text that is no part of any key, with a name for it. Not a short secret, which also turns up by chance."""
        secrets = secrets_in(dict(sorted(self.env.items())), self.pipeline.secret_names)
        long_secrets = {value: name for value, name in secrets.items() if len(value) >= SECRET_LENGTH}
        return dict.fromkeys(map(str, (self.project.folder, self.project.shown_folder)), "LOOM_STATE") | long_secrets

    @cached_property
    def before_agents(self) -> set[str]:
        """The stages whose results may reach an agent: those before one, and those in a group with one."""
        agents = [path for path, node in self.pipeline.nodes.items() if node.kind == "agent"]
        tops = {path.partition(".")[0] for path in agents}
        return self.selection.before(agents) | {path for path in self.pipeline.nodes if path.partition(".")[0] in tops}
