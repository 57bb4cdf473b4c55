"""Small models with which tests and benchmarks look at the transports."""

from pathlib import Path

_SOURCES = Path(__file__).with_name("probe_sources")


def add_worker(repository, name, worker_class, config=""):
    """Serve a class of tests/support/probe_sources/probes.py as the model `name`."""
    source = (_SOURCES / "probes.py").read_text()
    _add(repository, name, f"{source}\nTritonPythonModel = triton_model({worker_class})\n", config)


def add_foreign(repository, name, config):
    """A plain Python-backend model that knows nothing of this project. It answers `x` with `y = x + 1`."""
    _add(repository, name, (_SOURCES / "foreign.py").read_text(), config)


def add_standard_probes(repository):
    for worker_class in ("Identity", "Probe", "Rows", "Touch", "Count", "Texts", "Witness"):
        add_worker(repository, worker_class.lower(), worker_class)
    add_worker(repository, "twins", "Probe", "instance_group [{kind: KIND_CPU, count: 2}]")
    add_foreign(repository, "foreign", f"max_batch_size: 4 {foreign_tensors(50_000)}")


def foreign_tensors(length):
    tensor = f"data_type: TYPE_FP32, dims: [{length}]"
    return f'input [{{name: "x", {tensor}}}] output [{{name: "y", {tensor}}}]'


def _add(repository, name, source, config):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1" / "model.py").write_text(source)
    placed = "" if "instance_group" in config else "instance_group [{kind: KIND_CPU}]"
    (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{placed}\n{config}\n')
