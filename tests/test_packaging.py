"""The shape of the project: files that work when copied alone, folders that keep apart, and the installed command."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
from toys import ROOT, arguments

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
        (tmp_path / name / "mine").mkdir(parents=True)
        sentence = (ROOT / f"nets/{name}.py").read_text().split("Copy it with ")[1].split(", into")[0]
        for file in [f"{name}.py", *sentence.replace(" and", ",").split(", ")]:
            shutil.copy(ROOT / "nets" / file, tmp_path / name / "mine")
        jobs[f"mine.{name}"] = tmp_path / name
    pairs = [str(part) for module, folder in jobs.items() for part in (folder, module)]
    done = subprocess.run([sys.executable, "-I", "-c", EXAMPLES, *pairs], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.splitlines() == [f"works {module}" for module in jobs], done.stdout + done.stderr


@pytest.mark.parametrize("folder", sorted(FOLDERS))
def test_folders_import_neither_each_other_nor_anything_undeclared(folder):
    required, extras = {"torch", "torchvision", "numpy", "PIL", "nltk"}, {"openslide", "h5py", "pycocoevalcap"}
    for path in (ROOT / folder).glob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            allowed = required | sys.stdlib_module_names | (set() if node in tree.body else extras)
            assert {name.split(".")[0] for name in names} <= allowed, path


def test_installed_from_a_git_url_it_works_beside_a_users_own_data_folder(toy_data, tmp_path):
    """pip builds the wheel on the way. The dependencies are this environment's."""
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for folder in FOLDERS:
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

    shutil.copytree(toy_data["sgmt"], home / "data")
    (home / "data/__init__.py").touch()
    options = {
        "cwd": home,
        "env": os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{home}"},
        "check": True,
        "text": True,
    }
    subprocess.run([site / "bin/plaincap", "train_sgmt", *arguments("sgmt", "data", home / "runs/sgmt")], **options)
    assert subprocess.run(
        [site / "bin/plaincap", "caption", "data/slide-000"], stdout=subprocess.PIPE, **options
    ).stdout.startswith("slide-000\t")
