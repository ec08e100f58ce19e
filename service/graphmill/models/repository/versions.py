"""A repository's folders as the catalog's records, and their versions as graphs."""

import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import graphmill_engine as gm
from graphmill.errors import UnknownModelError
from graphmill.models.loading import FindModel, Loaded, Loader
from graphmill.models.repository import config as configs
from graphmill.models.repository import graphs
from graphmill.models.repository.config import Config
from graphmill.models.repository.folders import ModelFolder, VersionFolder, stamp_of
from graphmill.store import Record, Version


class RepositoryVersion(Version, frozen=True):
    """It has all that is needed to load it, so it means the same after the repository has been read again."""

    model: str
    folder: VersionFolder
    config: Config
    labels: dict[str, list[str]]
    """By the name of the output whose classes they are."""
    steps: tuple["RepositoryVersion", ...]
    problem: str
    """Why it cannot be served, if that is known without loading it."""
    fingerprint: str

    @property
    def root(self) -> str:
        return self.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


def records_of(models: Mapping[str, ModelFolder], most_nesting: int) -> dict[str, Record]:
    """Each ensemble is bound to the versions of its steps that are served now."""
    records: dict[str, Record] = {}

    def record_of(name: str, callers: tuple[str, ...]) -> Record:
        if name not in records:
            model, problem = models[name], ""
            steps: tuple[RepositoryVersion, ...] = ()
            try:
                steps = tuple(called(step, (*callers, name)) for step in configs.steps(model.config))
            except (gm.ModelError, UnknownModelError) as error:
                problem = str(error)
            versions = tuple(_version(model, folder, steps, problem) for folder in model.versions)
            records[name] = Record(name=name, versions=versions, last=versions[-1].number, unloaded=model.unloaded)
        return records[name]

    def called(step: Config, callers: tuple[str, ...]) -> RepositoryVersion:
        name, number = step["model_name"], step["model_version"]
        if name in callers:
            raise gm.ModelError(f"The steps form a cycle: {' -> '.join([*callers[callers.index(name) :], name])}.")
        if len(callers) > most_nesting:
            raise gm.ModelError(f"The ensembles are nested more than {most_nesting} deep.")
        if name not in models or models[name].unloaded:
            raise gm.ModelError(f"Its step {name[:200]!r} is {'unloaded' if name in models else 'in no repository'}.")
        version = record_of(name, callers).version(number if number > 0 else None)
        assert isinstance(version, RepositoryVersion)
        if version.problem:
            raise gm.ModelError(f"Its step {name!r} is unavailable. {version.problem}")
        return version

    return {name: record_of(name, ()) for name in sorted(models)}


def load(version: RepositoryVersion, loader: Loader, find_model: FindModel) -> Loaded:
    """`find_model` is for a version that is graph JSON with calls of its own."""
    if version.problem:
        raise gm.ModelError(version.problem)
    if version.folder.path:
        return loader.shared(version.root, partial(_load_file, version, version.folder.path, loader, find_model))
    return loader.shared(version.root, partial(_load_ensemble, version, loader, find_model))


def _load_file(version: RepositoryVersion, path: Path, loader: Loader, find_model: FindModel) -> Loaded:
    if stamp_of(path) != version.folder.stamp:
        remedy = f"POST /v2/repository/models/{version.model}/load reads them again."
        raise gm.ModelError(f"The files of version {version.number} have changed or gone. {remedy}")
    model = loader.served(path, version.folder.stamp, find_model)
    document = graphs.adapter(version.model, version.config, model.graph)
    return loader.composed(document, lambda *_: model) if document else model


def _load_ensemble(version: RepositoryVersion, loader: Loader, find_model: FindModel) -> Loaded:
    called: dict[tuple[str, int | None], Loaded] = {}
    for step in version.steps:
        try:
            called[step.model, step.number] = load(step, loader, find_model)
        except gm.ModelError as error:
            raise gm.ModelError(f"Its step {step.model!r} is unavailable. {error}") from None
    steps = [(step.number, step.config, called[step.model, step.number].graph) for step in version.steps]
    loaded = loader.composed(graphs.ensemble(version.config, steps), lambda name, number: called[name, number])
    graphs.check_outputs(version.config, loaded.graph)
    return loaded


def _version(
    model: ModelFolder, folder: VersionFolder, steps: tuple[RepositoryVersion, ...], problem: str
) -> RepositoryVersion:
    # An ensemble's output has the labels of the step that makes it, unless it has its own.
    inherited = {
        tensor: version.labels[key]
        for step, version in zip(configs.steps(model.config), steps, strict=False)
        for key, tensor in step["output_map"].items()
        if key in version.labels
    }
    problem = folder.problem or problem
    facts = model.name, folder.sha256, folder.stamp, model.config, model.labels, problem, [each.root for each in steps]
    return RepositoryVersion(
        **folder.model_dump(include={"number", "sha256", "size", "created"}),
        origin="file",
        model=model.name,
        folder=folder,
        config=model.config,
        labels=inherited | model.labels,
        steps=steps,
        problem=problem,
        fingerprint=hashlib.sha256(ascii(facts).encode()).hexdigest(),
    )
