import runpy
from pathlib import Path


def test_the_diagram_in_the_docs_is_the_table_of_moves():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "draw-states"))
    assert script["diagram"]() in script["PAGE"].read_text(), "run scripts/draw-states"
