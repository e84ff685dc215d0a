"""Every development task. `nox -l` lists them; arguments after `--` go to the tool.

Sessions share the environment `.nox/dev`, and each adds only what it needs, so torch is installed
once. Set MONARCH_DEV_PYTHON to use an environment of your own as it is.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "typecheck", "tests", "integration"]

ROOT = Path(__file__).resolve().parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
CORE = [ROOT / "packages/transport", ROOT / "packages/core"]
PYTEST = ("-m", "pytest")
PARALLEL = ("-n", "2", "--dist", "loadfile")


def group(*names):
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), *names)


def environment(
    session, requirements, packages=PACKAGES, *, name="dev", base=sys.executable, torch=None
):
    """Install into `.nox/<name>` unless that was done already, and return its interpreter."""
    # Tests start thousands of interpreters, which would each compile the checkout again.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if name == "dev" and (own := os.environ.get("MONARCH_DEV_PYTHON")):
        return own
    home = ROOT / ".nox" / name
    python = str(home / "bin/python")
    if not Path(python).exists():
        session.run(base, "-m", "venv", "--clear", str(home))
    pins = [f"torch=={torch}.*"] if torch else ["-c", str(ROOT / "constraints.txt")]
    arguments = [*pins, *requirements, *(f"--editable={package}" for package in packages)]
    inputs = [ROOT / "constraints.txt", *(package / "pyproject.toml" for package in packages)]
    state = repr([arguments, [path.read_bytes() for path in inputs]])
    stamp = home / f"installed-{hashlib.sha256(state.encode()).hexdigest()[:16]}"
    if not stamp.exists():
        session.run(python, "-m", "pip", "install", "--quiet", *arguments)
        stamp.touch()
    # Tests and examples start `monarch`, `torchrun` and the like by name.
    session.env["PATH"] = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return python


def targets(session, *default):
    """The arguments after `--`, and `default` too unless they name tests themselves."""
    named = any((ROOT / arg.partition("::")[0]).exists() for arg in session.posargs if arg)
    return [*(() if named else default), *session.posargs]


@nox.session
def demo(session):
    """Train a small language model on a mesh of actors."""
    python = environment(session, ["torch", "numpy", "tqdm"], CORE)
    session.chdir(session.invoked_from)
    session.run(python, str(ROOT / "docs/examples/train.py"), *session.posargs)


@nox.session
def tests(session):
    """Run every package's tests."""
    python = environment(session, group("dev"))
    session.run(python, *PYTEST, *PARALLEL, *targets(session, "packages"))


@nox.session
def integration(session):
    """Run the tests that cross packages or hosts. Add `-- -m slow` for the long ones."""
    python = environment(session, group("dev"))
    session.run(python, *PYTEST, *PARALLEL, *targets(session, "integration_tests"))


@nox.session
def clusters(session):
    """Start real schedulers on this machine and train under each. Needs root."""
    python = environment(session, group("test", "clusters"), name="clusters")
    session.run(python, "integration_tests/rigs/install.py")
    session.env["MONARCH_REQUIRE_CLUSTERS"] = "1"  # A missing scheduler fails instead of skipping.
    session.run(python, *PYTEST, "-m", "", *targets(session, "integration_tests/clusters"))


@nox.session
@nox.parametrize("version", ["2.11", "2.13", "2.14"], ids=["2.11", "2.13", "2.14"])
def torch(session, version):
    """Run the tests of what depends on torch against one of its versions."""
    python = environment(session, group("dev"), name=f"torch-{version}", torch=version)
    suites = [f"packages/{name}" for name in ("transport", "tensor-engine", "simulator", "timer")]
    session.run(python, *PYTEST, *PARALLEL, *targets(session, *suites))


@nox.session
@nox.parametrize("version", ["3.11", "3.12", "3.13"], ids=["3.11", "3.12", "3.13"])
def core(session, version):
    """Run the core and transport tests that need no torch, on one Python version."""
    base = shutil.which(f"python{version}")
    # A version manager's shim can be on PATH for a version that it will not run.
    if base is None or subprocess.run([base, "-V"], capture_output=True).returncode:
        session.skip(f"no working python{version} is on PATH")
    python = environment(session, group("test"), CORE, name=f"core-{version}", base=base)
    files = [path for package in CORE for path in sorted(package.glob("tests/test_*.py"))]
    needs_torch = re.compile(r"\b(import|from) torch\b")
    files = [str(path) for path in files if not needs_torch.search(path.read_text("utf-8"))]
    session.run(python, *PYTEST, *PARALLEL, *targets(session, *files))


@nox.session
def lint(session):
    """Check style, formatting and which package imports which."""
    python = environment(session, group("lint"), [])
    session.run(python, "-m", "ruff", "check", ".")
    session.run(python, "-m", "ruff", "format", "--check", ".")
    session.run(python, "devtools/check_imports.py")


@nox.session
def typecheck(session):
    """Run mypy in strict mode."""
    environment(session, group("dev"))
    session.run(environment(session, group("lint"), []), "-m", "mypy", *session.posargs)


@nox.session
def bench(session):
    """Measure against torchmonarch, Ray and the floors. See `nox -s bench -- --help`."""
    python = environment(session, group("dev"))
    session.run(python, "integration_tests/benchmarks/run.py", *session.posargs)


@nox.session
def build(session):
    """Build every wheel into dist/. Install with `pip install -f dist monarch-mesh`."""
    python = environment(session, ["hatchling>=1.27"], [])
    session.run(python, "devtools/build_wheels.py", *(session.posargs or ["dist"]))


@nox.session
def docs(session):
    """Build the manual into docs/_build, with warnings as errors."""
    environment(session, group("dev"))
    python = environment(session, group("docs"), [])
    session.run(python, "-m", "sphinx", "-W", "--keep-going", "-q", "docs", "docs/_build")
