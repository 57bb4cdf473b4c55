"""How an endpoint is made: from a worker's name, or from a model folder in any config dialect."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository import dialect
from amdinfer_server.repository.configs import amdinfer_steps, check_triton_config, parse_triton, read_config
from amdinfer_server.repository.folders import config_file, fingerprint_of
from amdinfer_server.repository.names import check_name, parameter_texts
from amdinfer_server.repository.versions import listed, selected, versions_in
from amdinfer_server.repository.workers import bundled
from amdinfer_server.triton.backends import PREFIX


@dataclass(frozen=True)
class Recipe:
    """With no folder, no worker and no text, Triton finds the model remotely."""

    family: str
    """The name that its first endpoint gets."""
    folder: Path | None = None
    worker: str | None = None
    """Set when we write the whole config: for a worker's load, and for amdinfer's dialects."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """What the config gets."""
    text: str = ""
    """Its own config, in Triton's dialect."""
    fingerprint: int = 0
    versions: tuple[int, ...] = (1,)
    """Those that it serves, in rising order."""
    next: str = ""
    """The endpoint that its outputs go to."""
    parts: tuple[str, ...] = ()
    """The hidden endpoints of a chain's step. The first runs its model."""
    is_ours: bool = False
    """Whether `text` is an ensemble that we wrote, which has no files and takes no parameters."""
    asked: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The caller's own parameters."""
    then: Recipe | None = field(default=None, compare=False)
    """The next step in the same config, until that has an endpoint."""
    added: frozenset[int] = field(default=frozenset(), compare=False)
    """The versions that callers loaded beside the usual ones."""
    is_chosen: bool = field(default=False, compare=False)
    """Whether the operator chose the version."""
    warnings: tuple[str, ...] = field(default=(), compare=False)

    @property
    def is_remote(self) -> bool:
        return not (self.folder or self.worker or self.text)

    def config_text(self, name: str, instances: int, present: Iterable[int] = ()) -> str:
        """The config of the endpoint `name`, for a folder that also has the versions in `present`."""
        config = parse_triton(self.text)
        if selected(config.version_policy, {*present, *self.versions}) != self.versions:
            config.ClearField("version_policy")
            config.version_policy.specific.versions.extend(self.versions)
        if config.name:
            config.name = name
        if not self.is_ours:
            for key, value in self.parameters.items():
                config.parameters[key].string_value = value
        if self.worker and not self.is_ours:
            config.name, config.backend = name, PREFIX + self.worker
            config.instance_group.add(count=instances, **_placement(self.parameters))
        elif instances > 1:
            group = config.instance_group[0] if config.instance_group else config.instance_group.add()
            group.count = (group.count or self._default_count(config)) + instances - 1
        # Left as it is, it keeps its line numbers, and any field that is newer than our schema.
        return self.text if config == parse_triton(self.text) else str(text_format.MessageToString(config))

    @cached_property
    def steps(self) -> list[tuple[str, int]]:
        """The models that an ensemble is made of, each with its version, which is -1 for the latest."""
        if "ensemble_scheduling" not in self.text:
            return []
        steps = parse_triton(self.text).ensemble_scheduling.step
        return [(step.model_name, step.model_version) for step in steps]

    def uses(self, endpoint: str) -> bool:
        return any(endpoint == name for name, _ in self.steps)

    def replaces(self, running: Recipe) -> bool:
        """Whether it takes new instances, rather than only some of those that run."""
        keeps_versions = set(self.versions) <= set(running.versions)
        return not keeps_versions or replace(self, versions=running.versions) != running

    def is_asked_like(self, other: Recipe) -> bool:
        """Whether the same call made both, whatever the folder's config said at the time."""
        return (self.family, self.folder, self.asked) == (other.family, other.folder, other.asked)

    def serves(self, other: Recipe) -> bool:
        """Whether an endpoint of this recipe is what `other` asks for, in other words."""
        if (self.family, self.parameters, self.next) != (other.family, other.parameters, other.next):
            return False
        if (self.folder, self.worker) == (other.folder, other.worker):
            return True
        # A repository's `echo` with nothing but the backend's name is the plain echo worker.
        if other.folder or self.folder is None or self.parameters or self.family != other.worker:
            return False
        config = parse_triton(self.text)
        files = self.folder.glob("[0-9]*/[!.]*")
        return config.backend == PREFIX + self.family and not config.parameters and not any(files)

    def _default_count(self, config: Any) -> int:
        """Triton gives a model two instances if it runs on ONNX Runtime or TensorFlow, and otherwise one."""
        if kind := config.backend or config.platform:
            return 2 if kind.startswith(("onnxruntime", "tensorflow")) else 1
        names = ("model.onnx", "model.graphdef", "model.savedmodel")
        return (
            2 if any(Path(self.folder or "", str(self.versions[-1]), name).exists() for name in names) else 1
        )


def worker_recipe(worker: object, parameters: Mapping[str, object]) -> Recipe:
    name = check_name(worker, "a worker").lower()
    asked = parameter_texts(parameters)
    if (other := asked.pop("worker", name)).lower() != name:
        raise InvalidRequest(f"the load names the worker '{name}', but its parameter 'worker' says {other!r}")
    return _run_by(name, Recipe(name, asked=asked), asked)


def folder_recipe(
    folder: Path, parameters: Mapping[str, object], version: int | None = None, config_name: str = ""
) -> Recipe:
    """`parameters` are the caller's, which beat the config's. So does `version`."""
    name = check_name(folder.name, "a model")
    asked, present = parameter_texts(parameters), versions_in(folder)
    if version is not None and version not in present:
        raise NotFound(f"'{name}' has no version {version}; {folder} has {listed(present) or 'none'}")
    file = config_file(folder, config_name)
    recipe = Recipe(name, folder, fingerprint=hash(fingerprint_of(folder)), asked=asked)
    try:
        text = read_config(file) if file else ""
        if file and (theirs := amdinfer_steps(text, file)):
            # amdinfer serves version 1 unless it is asked for another.
            usual = 1 if 1 in present or not present else present[-1]
            return _from_amdinfer(replace(recipe, versions=(usual if version is None else version,)), *theirs)
        return _from_triton(recipe, text, present, version)
    except InvalidRequest as error:
        raise type(error)(f"{file or folder}: {error}") from None


def _from_triton(recipe: Recipe, text: str, present: tuple[int, ...], version: int | None) -> Recipe:
    assert recipe.folder
    config, parameters = parse_triton(text), dict(recipe.asked)
    following = parameters.pop("next", "")
    check_triton_config(config, recipe.folder, parameters)
    versions = selected(config.version_policy, present) if version is None else (version,)
    if not versions:
        raise NotFound(f"its version_policy picks none of its versions, which are {listed(present)}")
    absent = [number for number in config.version_policy.specific.versions if number not in present]
    warnings = tuple(f"its version_policy names version {number}, which has no folder" for number in absent)
    return replace(
        recipe, parameters=parameters, text=text, versions=versions, next=following, warnings=warnings
    )


def _from_amdinfer(recipe: Recipe, steps: list[dialect.Step], warnings: list[str]) -> Recipe:
    assert recipe.folder
    version_folder, then = recipe.folder / str(recipe.versions[0]), None
    for step in reversed(steps):
        try:
            parameters = parameter_texts(dialect.load_parameters(step, version_folder, recipe.asked))
            parameters.pop("share", None)
            if then:  # The caller's `next` comes after the last step.
                parameters.pop("next", None)
            own = replace(recipe, family=step.name, then=then, warnings=tuple(warnings) * (step is steps[0]))
            then = _run_by(parameters.pop("worker"), own, parameters)
        except InvalidRequest as error:
            raise type(error)(f"in the step '{step.name}', {error}") if len(steps) > 1 else error from None
    assert then
    return then


def _run_by(name: str, recipe: Recipe, parameters: Mapping[str, str]) -> Recipe:
    own = {key: value for key, value in parameters.items() if key != "next"}
    worker, own_parameters, warnings = bundled(name, own)
    return replace(
        recipe,
        worker=worker,
        parameters=own_parameters,
        next=parameters.get("next", ""),
        warnings=recipe.warnings + warnings,
    )


def _placement(parameters: Mapping[str, str]) -> dict[str, Any]:
    """A worker runs on the CPU unless its load says `device=cuda` or `device=cuda:N`."""
    device = parameters.get("device", "").strip().lower()
    if not device.startswith(("cuda", "gpu")):  # Other values are the worker's own, such as an FPGA's number.
        return {"kind": "KIND_CPU"}
    if not (gpu := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,3}))?", device)):
        raise InvalidRequest(f"the parameter 'device' names a GPU as cuda or cuda:N, not {device!r}")
    return {"kind": "KIND_GPU", "gpus": [int(gpu[1] or 0)]}
