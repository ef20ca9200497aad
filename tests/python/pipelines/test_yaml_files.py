"""What pipeline and settings files mean, with PyYAML as the oracle, and what they may cost."""

import json
import os
import random
import re
import resource
import subprocess
import sys

import pytest
import yaml

import tensorferry
from helpers import MIB, PATIENT

STAGE = "pipelines:\n  p:\n    stages:\n    - name: a\n      handler: {}\n"
HEAD = STAGE.format("show:Show") + "      options:\n"
SHOW = """
import os
class Show:
    def __init__(self, **options):
        print("options", ascii(options), flush=True)
        os._exit(0)
"""


class Oracle(yaml.SafeLoader):
    """PyYAML, but as in YAML 1.2 and the manual, 1e-3 is a number and dates and times are text."""

    def resolve(self, kind, value, implicit):
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if tag.endswith(":timestamp") or ":" in value:
                return "tag:yaml.org,2002:str"
            if re.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)[eE][-+]?\d\d?|\.\d+)", value):
                return "tag:yaml.org,2002:float"
        return tag


def run_worker(site, text):
    """The program itself starts fast, and is run within 2 GiB."""
    (site.directory / "show.py").write_text(SHOW)
    site.file.write_bytes(text.encode())
    program = os.environ["BUILD_DIR"] + "/bin/tensorferry"
    return subprocess.run(
        [program, "worker", site.file, "--stage=a", "--metrics-listen=none"],
        env=os.environ | {"TENSORFERRY_PYTHON": sys.executable, "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2048 * MIB,) * 2),
        capture_output=True,
        text=True,
        timeout=PATIENT,
        check=False,
    )


def typed(value):
    """Tells 1 from 1.0 and True, and makes NaN equal to itself."""
    if isinstance(value, dict):
        return {repr(key): typed(item) for key, item in value.items()}
    return [*map(typed, value)] if isinstance(value, list) else repr(value)


def options_of(done):
    assert done.returncode == 0, done.stderr
    shown = done.stdout.removeprefix("options ")
    return eval(shown, {"inf": float("inf"), "nan": float("nan")})


def expected(text):
    return yaml.load(text, Oracle)["pipelines"]["p"]["stages"][0]["options"]


def indented(lines):
    return "".join(f"        {line}\n" for line in lines)


WORDS = """true False TRUE null Null ~ y n Y none None nO inf nan .inf -.inf +.INF .nan -.nan .Nan
0 -0 +7 007 0x1F -0x1f 0b101 0x 0xg 1_000_000 1_000.5 123456789012345678901234567890 1. .5 -.5 -0.0
1e-3 1E5 1.5e+10 123e4567 1.2.3 v1 16:9 12:30:45 2024-01-15 1__a _1 +-5 é a#b /a/b http://a/b
!!str·5 !!str·null !!str·no !!int·'5' !!float·1 !!bool·yes !!null·''"""
AMBIGUOUS = """no No NO yes on Off tRUE 010 08 -0123 0o17 2024_01_15 1_0.5 1.0e+999
0xFFFFFFFFFFFFFFFFF !ENV·x !!binary·aGk= !!set·{a} !!int·x"""


def random_numeral(rng):
    return rng.choice(["", "", "-", "+"]) + "".join(
        [rng.choice("0012789"), *rng.choices("0011789._e-+xb", k=rng.randrange(5))]
    )


def random_text(rng):
    parts = [*"ab no1 :#-'\"\\\n\t,[{&*é😀", "\n\n", "1\u00a0%"]
    return "".join(rng.choices(parts, k=rng.randrange(9)))


def random_value(rng, anchors, depth=0):
    """As flow YAML."""
    kind = rng.randrange(7 if depth < 3 else 4)
    if kind < 2:
        return rng.choice(WORDS.split()).replace("·", " ")
    if kind == 2:
        return json.dumps(random_text(rng), ensure_ascii=False)
    if kind == 3:
        return f"*{rng.choice(anchors)} " if anchors else repr(rng.uniform(-1e9, 1e9))
    if kind == 4:
        return f"[{', '.join(random_value(rng, anchors, depth + 1) for _ in range(3))}]"
    keys = rng.sample(["0", "'0'", "-2", "2.5", "true", "null", "a", "b", "'<<'", "'no'"], 3)
    entries = [f"{key}: {random_value(rng, anchors, depth + 1)}" for key in keys]
    # PyYAML 6.0.5 lets the wrong mapping win if one is merged twice, so only m's are merged.
    mergeable = [name for name in anchors if name.startswith("m")]
    if mergeable and kind == 6:
        sources = rng.sample(mergeable, min(len(mergeable), 3))
        entries.insert(rng.randrange(4), f"<<: [{', '.join(f'*{s} ' for s in sources)}]")
    name = f"{'n' if len(entries) > 3 else 'm'}{rng.getrandbits(40)}"
    if depth == 0 and len(anchors) < 8 and "".join(entries).count("*") < 4:
        anchors.append(name)
    return f"&{name} {{{', '.join(entries)}}}"


def random_block(rng, name):
    lines = rng.choices(["a b", "no", "# c ", "", "  deeper", "x\u00a0: y"], k=rng.randrange(4))
    style = rng.choice(["|", "|-", "|+", ">", ">-", ">+"])
    return [f"{name}: {style}", *(f"  {line}" for line in ["first", *lines])]


@pytest.mark.parametrize("seed", range(4))
def test_options_arrive_equal(site, seed):
    rng = random.Random(seed)
    anchors, lines = [], []
    for index in range(150):
        lines.append(f"v{index}: {random_value(rng, anchors)}")
        lines += random_block(rng, f"b{index}")
    text = HEAD + indented(lines)
    got, wanted = typed(options_of(run_worker(site, text))), typed(expected(text))
    assert [
        (key, got.get(key), value) for key, value in wanted.items() if got.get(key) != value
    ] == []
    assert list(got) == list(wanted)


@pytest.mark.parametrize("style", [None, "'", '"', "|", ">"])
def test_texts_that_pyyaml_wrote_arrive_equal(site, style):
    rng = random.Random(0)
    options = {
        f"v{index}": {random_text(rng): [" ".join(random_text(rng) for _ in range(index % 9))]}
        for index in range(300)
    }
    whole = yaml.safe_load(HEAD)
    whole["pipelines"]["p"]["stages"][0]["options"] = options
    text = yaml.safe_dump(whole, default_style=style, allow_unicode=True, width=50)
    # The short escape of a no-break space is refused, with this as the fix.
    got = options_of(run_worker(site, text.replace("\\_", "\\u00a0")))
    assert [(got[key], value) for key, value in options.items() if got[key] != value] == []


def test_a_numeral_arrives_equal_or_is_refused_with_its_line(site):
    rng = random.Random(0)
    lines = [f"v{index}: {random_numeral(rng)}" for index in range(200)]
    # PyYAML itself fails on 0x_ and 0b_.
    lines = [line for line in lines if not re.search(r"0[xb]_+$", line)]
    while (done := run_worker(site, HEAD + indented(lines))).returncode == 78:
        number = int(re.search(r"line (\d+): .* Write ", done.stderr)[1])
        refused = lines.pop(number - 1 - HEAD.count("\n"))
        assert re.search(r": [-+]?0\d|_", refused), "only these forms are ambiguous"
    assert typed(options_of(done)) == typed(expected(HEAD + indented(lines)))


@pytest.mark.parametrize("form", ["a: {}", "a: [1, {}]", "a: {{{}: 1}}"])
def test_what_is_ambiguous_is_refused_with_its_line_and_the_fix(site, form):
    for word in AMBIGUOUS.split():
        done = run_worker(site, HEAD + indented(["b: 1", form.format(word.replace("·", " "))]))
        assert done.returncode == 78, word
        assert re.search(r"line 8: .*(with the quotes|Remove it|a single value)", done.stderr)


def test_the_manuals_options(site):
    lines = ["labels: {0: cat, 1: dog}", "floor: -.inf", "on: 'no'", "lr: 1e-3", "day: 2024-01-15"]
    assert typed(options_of(run_worker(site, HEAD + indented(lines)))) == typed(
        {"labels": {0: "cat", 1: "dog"}, "floor": -float("inf"), "on": "no"}
        | {"lr": 0.001, "day": "2024-01-15"}
    )
    assert "already set" in run_worker(site, HEAD + indented(["a: {1: x, 1.0: y}"])).stderr


def test_the_last_value_of_a_file_keeps_its_line_end(site):
    assert options_of(run_worker(site, HEAD + indented(["a: |", "  Say: "]))) == {"a": "Say: \n"}


def test_a_mapping_that_is_merged_twice_keeps_its_place(site):
    lines = ["a: &a {x: 1}", "b: &b {<<: *a}", "c: {<<: [*a, {x: 2}, *b]}"]
    assert options_of(run_worker(site, HEAD + indented(lines)))["c"] == {"x": 1}


def test_a_program_gets_single_values_as_written(site):
    program = os.environ["BUILD_DIR"] + "/bin/upper"
    site.write(STAGE.format(program) + "      options: {prefix: no}")
    site.start_worker("a")
    site.start_gateway()
    assert site.client.infer("p", {"text": ["a"]})["text"].strings()[0] == b"noA"


LONG = "x" * 60_000
TOO_LARGE = {
    "aliases of a long text": [f"a: &a {LONG}", f"b: [{'*a,' * 30_000}]"],
    "keys of one list": [f"a: &a [{'1,' * 30_000}]", *(f"k{i}: *a" for i in range(5000))],
    "doubling": ["a0: &a0 []", *(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(60))],
    "merges": ["a0: &a0 {}", *(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}" for i in range(60))],
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_aliases_have_one_budget(site, name):
    done = run_worker(site, HEAD + indented(TOO_LARGE[name]))
    assert done.returncode == 78
    assert re.search(r"line \d+: .*larger than 16 MiB", done.stderr)


def test_replicas_count_towards_the_budget(site):
    stages = "".join(f"    - {{name: s{i}, handler: echo, replicas: 1024}}\n" for i in range(9000))
    done = run_worker(site, STAGE.format("echo") + stages)
    assert done.returncode == 78
    assert re.search(r"line \d+: .*larger than 16 MiB", done.stderr)


def test_a_settings_file_has_the_budget_too(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text(f"paths: [&a '{'shm ' * 5000}', {'*a,' * 1000}]")
    with pytest.raises(tensorferry.ConfigError, match=r"line 1: .*larger than 16 MiB"):
        tensorferry.Endpoint(config=file)


def test_settings_merge(site):
    file = site.directory / "settings.yaml"
    file.write_text("<<: [{group: first}, {group: second, arena: {max: 1MiB}}]\narena: {max: 2MiB}")
    with tensorferry.Endpoint("e", config=file) as endpoint:
        assert endpoint.address == "local://first/e"
        assert endpoint.stats()["arena_limit_bytes"] == 2 * MIB
    site.write(
        """
        settings: &all {group: blue}
        pipelines:
          p:
            stages:
            - &first {name: a, handler: echo, settings: &own {group: red, ttl: 1s}}
            - {<<: [{name: b}, *first], settings: {<<: [*own, *all]}}
        """
    )
    site.start_worker("b").expect("local://red/b")
