"""Models as C arrays."""

import subprocess

import pytest

from onert_train import ModelError, load
from tests.support import SHARED, mlp, needs_shared, require

CONTENT = mlp().to_bytes()
CELLS = ", ".join(f"0x{byte:02x}" for byte in CONTENT)
PROGRAM = """#include <stdio.h>
{declaration}
int main(void) {{
  fwrite({name}, 1, {name}_len, stdout);
  return (int)((size_t){name} % 16);
}}
"""


@pytest.mark.parametrize(
    ("file_name", "name", "language"),
    [
        ("model.h", "model", "c"),
        ("2 föö-net.v1.hpp", "model_2_f_net_v1", "c++"),
        ("int.h", "model_int", "c"),
        ("模型.h", "model", "c++"),
        ("data.c", "data", "c"),
        ("data.cc", "data", "c++"),
    ],
)
def test_the_array_compiles_is_aligned_and_holds_the_model(file_name, name, language, tmp_path):
    compiler = require("gcc", program=True)
    load(CONTENT).save(tmp_path / file_name)
    assert load(tmp_path / file_name).to_bytes() == CONTENT
    sources = ["main.txt"]
    declaration = f'#include "{file_name}"'
    if ".h" not in file_name:
        sources.append(file_name)
        declaration = f"extern const unsigned char {name}[]; extern const unsigned {name}_len;"
    program = PROGRAM.format(declaration=declaration, name=name)
    (tmp_path / "main.txt").write_text(program, encoding="utf-8")
    command = [compiler, "-Wall", "-Werror", "-x", language, *sources, "-o", "program"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "program"]) == CONTENT


@pytest.mark.parametrize(
    "source",
    [
        f"unsigned char m[] = {{{CELLS}}};\nunsigned int m_len = {len(CONTENT)};",
        f"// {{1}}\r\nconst uint8_t m[{len(CONTENT)}] PROGMEM =\r\n{{ /* a, b */ {CELLS},\r\n}};",
        f"const int t[] = {{1, 2}};\nalignas(8) const char m[] = {{{str(list(CONTENT))[1:-1]}}};",
        f"\ufeffconst unsigned char m[] __attribute__((aligned(4))) = {{{CELLS.upper()}}};",
    ],
    ids=["xxd", "comments", "decimal", "attribute"],
)
def test_arrays_from_other_tools_are_read(source, tmp_path):
    (tmp_path / "m.H").write_text(source, encoding="utf-8")
    assert load(tmp_path / "m.H").to_bytes() == CONTENT


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("extern const unsigned char m[];", "only declares"),
        (f"char m[] = {{{CELLS}", "cut short"),
        (f"char a[] = {{{CELLS}}}; char b[] = {{{CELLS}}};", r"several models \(a, b\)"),
    ],
    ids=["declaration", "truncated", "two"],
)
def test_a_file_without_one_whole_model_is_refused(source, message, tmp_path):
    (tmp_path / "m.h").write_text(source)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "m.h")


def test_an_overwritten_array_keeps_its_name(tmp_path):
    (tmp_path / "m.h").write_text(f"char g_net[] = {{{CELLS}}};")
    load(tmp_path / "m.h").save(tmp_path / "m.h")
    assert "g_net[]" in (tmp_path / "m.h").read_text()


def test_training_a_header_in_place_keeps_the_users_code(cli, project):
    source = f"#define CLASSES 3\nchar g_net[] = {{{CELLS}}};"
    (project / "m.h").write_text(source)
    cli("m.h", "--data", "d.npz", "-o", "m.h")
    assert (project / "m.before.h").read_text() == source


def test_only_a_header_with_other_code_is_backed_up(cli, project):
    (project / "config.h").write_text("#define PIN 3")
    for _ in range(2):
        cli("m.tflite", "--epochs", 0, "-o", "config.h")
    assert [path.read_text() for path in project.glob("*.before*")] == ["#define PIN 3"]


@needs_shared
def test_arduinos_header_holds_its_model():
    folder = SHARED / "data/arduino_gestures"
    assert load(folder / "model.h").to_bytes() == (folder / "arduino_gesture.tflite").read_bytes()
