"""Coverage-guided fuzzing of the spec reader and the formula language: `make fuzz`.

Any input may be rejected with a located error. A traceback, a slow input, or Python that
does not compile is a finding, and becomes a test once it is fixed.
"""

import random
import re
import sys
import textwrap
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gradsmith"]):
    from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY
    from tests.support.spec_templates import TEMPLATES, check_template

MAX_CPU_SECONDS = 5
ATOMS = """x y w xs n eps s dims flag mode kind out out_grad x_grad 0 1 -1 2 0.5 1e400
    9223372036854775807 None True [] [0] [x,y] 'a' inf float16 x.shape x.dtype x.ndim"""
OPERATORS = "+ - * / // % ** @ & | < == != in is and or"
FORMS = (
    *(f"($ {sign} $)" for sign in OPERATORS.split()),
    *("($ if $ else $)", "(not $)", "(-$)", "(~$)", "$[$]", "$[$:$]", "$[..., $]"),
    *("[$, $]", "[*$, $]", "[$ for x in $]", "[$ for n in range($) if $]"),
    *("[$ for x, n in zip($, $)]", "($ is None)", "needs($)", "unsupported('no')"),
    *("#($)", "#($, $)", "#($, $, $)", "$.#($)", "#($, dim=$)", "finfo($).eps"),
    *("$[$, $]", "$[$, None, ..., $]", "$[[$, $]]", "($, $)", "{'a': $, 1: $}[$]"),
    *("#(*$)", "#($, *$, $)", "#($, **{'dim': $})", "(lambda x, n=$: $)($)"),
    *("f'{$!r} {$:.2f}'", "($ < $ <= $)", "isinstance($, int)", "list(map(#, $))"),
    *("einsum('ij,...j->...i', $, $)", "einsum('ii', $)", "torch.tensor([[$], [$]])"),
    *(
        "$.mul_($)",
        "$.to($)",
        "$.values",
        "math.#($)",
        "(2**$ << $)",
        "F.dropout($, $)",
    ),
    *("torch.#($, $)", "F.#($)", "$.#()", "$.#_($)", "$[slice($, $)]", "$[$ > 0]"),
)
#: In these, `@` stands for an existing line, which becomes the body of the block.
STATEMENTS = (
    *("for t in range($):\n  @", "for t in $:\n  @", "if $:\n  @\nelse:\n  $ = $"),
    *("for n, t in enumerate($):\n  @\n  if $:\n    break", "if $:\n  continue\n@"),
    *("for t, y in zip($, $):\n  @\nelse:\n  x = $", "with torch.no_grad():\n  @"),
    *("def g(t=$):\n  @\n  return $\nx = g()", "if $:\n  return $\n@", "assert $\n@"),
    *("@\n$[$] = $", "@\n$[:, $] += $", "@\n$ *= $", "@\n$.#_($)", "@\n$.append($)"),
    *("$ = $.clone()\n@", "$, $ = $, $\n@", "$, *$ = $\n@"),
)
FUNCTIONS = """sum mean where cat stack split reshape exp pow max min len cast fit widen
    sum_to conj zeros_like index sorted reversed abs float int any prod size to rand_like
    round divmod bool tuple log2 isnan view new_tensor add fill zero clamp copy clone
    detach softmax transpose expand unbind chunk gather masked_fill relu flatten"""


def fill_form(rng, form, words):
    """Replace each `#` of `form` with a function, and each `$` with a word or an atom."""
    form = re.sub("#", lambda _: rng.choice(FUNCTIONS.split()), form)
    return re.sub(r"\$", lambda _: rng.choice(rng.choice([words, ATOMS.split()])), form)


def mutate(data, max_size, seed):
    """Replace one identifier or one line, since random bytes rarely parse."""
    rng = random.Random(seed)
    text = data[1:].decode(errors="ignore")
    words = list(re.finditer(r"(?<![\w.])\w+(?![\w(]| =)", text))
    if rng.random() < 0.25 or not words:
        return atheris.Mutate(data, max_size)
    if rng.random() < 0.3:
        span = rng.choice(list(re.finditer(r"(?m)^.+", text)))
        line = span[0].lstrip()
        block = fill_form(rng, rng.choice(STATEMENTS), [word[0] for word in words])
        indentation = span[0].removesuffix(line)
        replacement = textwrap.indent(block.replace("@", line), indentation)
    else:
        span = rng.choice(words)
        form = rng.choice(FORMS) if rng.random() < 0.7 else "$"
        replacement = fill_form(rng, form, [span[0]])
    mutated = text[: span.start()] + replacement + text[span.end() :]
    return (data[:1] + mutated.encode())[:max_size]


def run_input(data):
    start = time.process_time()
    if data:
        check_template(
            list(TEMPLATES)[data[0] % len(TEMPLATES)], data[1:].decode(errors="ignore")
        )
    assert time.process_time() - start < MAX_CPU_SECONDS, "this input is slow"


def write_seed_corpus(corpus):
    corpus.mkdir(parents=True, exist_ok=True)
    for template_index, (name, (_, *examples)) in enumerate(TEMPLATES.items()):
        if name == "file":
            examples = (
                (LIBRARY_DIRECTORY / "fused/activations.yaml").read_text().split("\n\n")
            )
        for example_index, text in enumerate(examples):
            (corpus / f"{name}-{example_index}").write_bytes(
                bytes([template_index]) + text.encode()
            )


if __name__ == "__main__":
    write_seed_corpus(Path(sys.argv[1]))
    atheris.Setup(sys.argv, run_input, custom_mutator=mutate)
    atheris.Fuzz()
