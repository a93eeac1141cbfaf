"""The shape of the project: files that work when copied alone, imports that go down, and the installed package."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
from toys import ROOT, arguments, copy_model, lines

import caption

ALONE = {
    "nets": ["layers", "swin", "kmeans", "search", "weights", "packed"],
    "data": ["vocab", "tiling", "images"],
    "metrics": ["tokenizer", "bleu", "rouge", "cider", "meteor"],
}
FOLDERS = {"nets", "data", "metrics", "engine"}
# Forking after the imports gives each example a clean interpreter without importing torch anew for each.
EXAMPLES = """
import doctest, importlib, os, sys, torch
for folder, module in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        os.chdir(folder)
        sys.path.insert(0, folder)
        failed, tried = doctest.testmod(importlib.import_module(module))
        print("works" if tried and not failed else "fails", module, flush=True)
        os._exit(0)
    os.wait()
"""


def test_each_standalone_file_and_each_model_with_its_named_siblings_runs_its_example(tmp_path):
    jobs = {}
    for folder, names in ALONE.items():
        for name in names:
            (tmp_path / name).mkdir()
            shutil.copy(ROOT / folder / f"{name}.py", tmp_path / name)
            jobs[name] = tmp_path / name
    for name in ("sgmt", "ptsn"):
        copy_model(name, tmp_path / name / "mine")
        jobs[f"mine.{name}"] = tmp_path / name
    pairs = [str(part) for module, folder in jobs.items() for part in (folder, module)]
    done = subprocess.run([sys.executable, "-I", "-c", EXAMPLES, *pairs], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.splitlines() == [f"works {module}" for module in jobs], done.stdout + done.stderr


SCRIPTS = {"train_sgmt", "train_ptsn", "caption", "score"}
REQUIRED = {"torch", "torchvision", "numpy", "PIL", "nltk"}
EXTRAS = {"openslide", "h5py", "pycocoevalcap"}  # only inside the function that needs one
BELOW = {"nets": set(), "data": set(), "metrics": set(), "engine": {"nets", "data", "metrics"}, "": FOLDERS}


def imported(node, folder):
    """The full names that an import statement in a file of this folder reaches."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    package = ["plaincap", *folder.split("/")]
    base = package[: len(package) + 1 - node.level] if node.level else []
    return [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]


def forbidden_imports(source, folder):
    tree = ast.parse(source)
    found = []
    for node in ast.walk(tree):
        for name in imported(node, folder):
            top, _, rest = name.partition(".")
            if top == "plaincap":
                inner = rest.partition(".")[0]
                own = folder.partition("/")[0]
                allowed = inner in BELOW[own] or (inner == own and getattr(node, "level", 0) > 0)
            else:
                allowed = top in REQUIRED | sys.stdlib_module_names or (top in EXTRAS and node not in tree.body)
            if not allowed:
                found.append(name)
    return found


def test_imports_go_down_and_need_nothing_undeclared():
    files = [(ROOT / f"{script}.py", "") for script in SCRIPTS]
    for folder in FOLDERS:
        files += [(path, path.parent.relative_to(ROOT).as_posix()) for path in (ROOT / folder).rglob("*.py")]
    assert {str(path): bad for path, folder in files if (bad := forbidden_imports(path.read_text(), folder))} == {}


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("nets", "from ..data import vocab"),
        ("nets", "from .. import data"),
        ("nets", "def f():\n    from plaincap.data.vocab import END"),
        ("data", "from nets.layers import END"),
        ("metrics", "import plaincap"),
        ("engine", "from ..caption import main"),
        ("engine", "import train_sgmt"),
        ("engine", "from data import vocab"),  # installed, this would be the user's own data/
        ("", "from caption import main"),
        ("data", "import h5py"),
        ("nets", "import timm"),
    ],
)
def test_the_check_of_imports_sees_each_way_to_break_the_rule(folder, line):
    assert forbidden_imports(line, folder)


def python(code, cwd, *path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("first", ["data.vocab", "plaincap.data.vocab"])
def test_in_a_clone_both_names_of_a_module_are_one_module_and_scoring_needs_no_torch(first):
    code = f"""
import {first}, sys
import data.vocab, plaincap.data.vocab, plaincap.score
print(data.vocab.Vocab is plaincap.data.vocab.Vocab, "torch" in sys.modules)
"""
    assert python(code, ROOT) == "True False\n"


NOTEBOOK = """
import data, json, plaincap
import plaincap.caption, plaincap.train_sgmt, plaincap.train_ptsn, plaincap.score

model = plaincap.load("runs/sgmt/model.pt")
results = [model.caption("data/slide-000/"), *model.caption_all(["data/slide-001", "data/none"])]
figures = plaincap.evaluate(["a dog runs", "two cats"], [["a dog runs"], ["two cats"]])
assert data.MINE and figures["ROUGE_L"] == 1
print(json.dumps([result.to_dict() for result in results]))
"""


@pytest.fixture
def home(toy_data, toy_runs, tmp_path, monkeypatch):
    """A user's folder, with a package of their own called data."""
    home = tmp_path / "home"
    shutil.copytree(toy_data["sgmt"], home / "data")
    shutil.copytree(toy_runs["sgmt"], home / "runs/sgmt")
    (home / "data/__init__.py").write_text("MINE = True")
    monkeypatch.chdir(home)
    return home


def assert_the_notebook_gives_the_scripts_results(home, library, capsys):
    capsys.readouterr()
    assert caption.main(["data/slide-000", "data/slide-001", "data/none", "--format", "jsonl"]) == 1
    assert json.loads(python(NOTEBOOK, home, library)) == lines(capsys.readouterr().out)


def test_a_clone_on_the_path_works_beside_a_users_own_data_folder(home, capsys):
    assert_the_notebook_gives_the_scripts_results(home, ROOT, capsys)


def test_installed_from_a_git_url_it_works_beside_a_users_own_data_folder(home, tmp_path, capsys):
    """pip builds the wheel on the way. The dependencies are this environment's."""
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in [*FOLDERS, "plaincap"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ]:
        shutil.copy(path, source)
    for git in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test"],
    ):
        subprocess.run(["git", *git], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*pip, f"git+file://{source}"], check=True, capture_output=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"plaincap", "bin"}

    assert_the_notebook_gives_the_scripts_results(home, site, capsys)
    options = {"env": os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{home}"}, "check": True, "text": True}
    subprocess.run([site / "bin/plaincap", "train_sgmt", *arguments("sgmt", "data", home / "runs/new")], **options)
    command = [site / "bin/plaincap", "caption", "data/slide-000", "--checkpoint", "runs/new/model.pt"]
    assert subprocess.run(command, stdout=subprocess.PIPE, **options).stdout.startswith("slide-000\t")
