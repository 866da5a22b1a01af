"""The manual's Python snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_memguard import MemGuard
from tests.support.steps import OOM_TEXT

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name != "recipes.md"  # test_recipes.py gives those their models.
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.fixture
def _short_runs(monkeypatch):
    init = Trainer.__init__
    short = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "limit_train_batches": 2,
        "limit_val_batches": 1,
    }
    monkeypatch.setattr(Trainer, "__init__", lambda self, **given: init(self, **{**short, **given}))


@pytest.mark.usefixtures("_short_runs")
@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code):
    Path("train.log").write_text(f"torch.OutOfMemoryError: {OOM_TEXT}")
    if "load_run" in code:
        Trainer(callbacks=[MemGuard()]).fit(BoringModel())
    model = BoringModel()
    exec(code, {"model": model})
    if ".fit(model" in code:
        assert model.trainer.global_step == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]
            assert anchor in slugs, anchor
