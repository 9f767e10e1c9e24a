"""A fast substitute for the C++ compiler."""

import shlex

#: Concatenates its inputs, so that any damage that it reads reaches the library.
FAKE_COMPILER = """
if [ -n "$SIGNAL_BUILD" ]; then kill -"$SIGNAL_BUILD" "$BUILD_PID"; sleep "$DELAY"; fi
case "$*" in *invalid.cpp*) echo "syntax error"; exit 1;; esac
while [ $# -gt 0 ]; do
  case "$1" in
    -o) output=$2; shift;;
    -include) if [ -e "$2.gch" ]; then cat "$2.gch"; else cat "$2"; fi; shift;;
    *.o|*.cpp|*.h) cat "$1";;
  esac
  shift
done > "output.$$"
mv "output.$$" "$output"
"""


def install_fake_compiler(directory, monkeypatch):
    """Select the fake compiler, and a cache in `directory`."""
    (directory / "compiler.sh").write_text(FAKE_COMPILER)
    monkeypatch.setenv("CXX", shlex.join(["sh", str(directory / "compiler.sh")]))
    monkeypatch.setenv("GRADSMITH_CACHE", str(directory / "cache"))
