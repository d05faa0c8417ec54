"""Secrets stay out of runs, and harmless text stays readable."""

import ast
import json
import random
import runpy
import shutil
import string
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfnb
from perfnb.probes import frames
from perfnb.records.exports import KINDS
from perfnb.records.masking.source import mask_code, mask_source, mask_text
from tests.support import jobs

HEX = "9f2c41d07be85a36c1d94e70ab52f8c3"
MIXED = "q7XbT2mZk9RwV4nLp0Yc"


@pytest.mark.parametrize(
    "code",
    [
        'post(token="swordfish")',
        "wandb.login(key='swordfish')",
        'login("me", "swordfish")',
        'psycopg2.connect("host=db password=swordfish")',
        'get(url, auth=("me", "swordfish"))',
        'get(url, headers={"X-Api-Key": "swordfish", "a": 1})',
        'get(url, headers={"h": f"Bearer swordfish{n}"})',
        'os.environ["WANDB_API_KEY"] = "swordfish"',
        'os.environ.setdefault("HF_TOKEN", "swordfish")',
        'token = os.getenv("T") or "sword" + "swordfish"',
        'user, dbPassword = "me", b"swordfish"',
        'secret: str = """a\nswordfish\n"""',
        'upload(\n    path,\n    api_key=(\n        "swordfish"\n    ),\n)',
        'run(["cli", "--token", "swordfish"])',
        'os.system("cli --api-key swordfish up")',
        'os.system("curl -u me:swordfish host")',
        "os.system(\"curl -H 'Authorization: token swordfish' host\")",
        'send(\'{"password": "swordfish"}\')',
        'read("s3://me:sw/rd@swordfish@bucket/x")',
        'get(f"https://host/{name}?a=1&code=swordfish")',
        r'send("{\"password\": \"swordfish\"}")',
        "push()  # log in with swordfish",
        'push("hf_Xswordfish")',
        'push("swordfish4!x")',
        f'push("{HEX}", "https://host/hook/{MIXED}")',
        'if password == "swordfish": go()',
        'push(x, token="swordfish',
        'push("postgres://me:swordfish',
    ],
)
def test_a_secret_in_source_is_masked(code):
    masked = mask_source(code)
    assert not any(secret in masked for secret in ("swordfish", HEX, MIXED))
    assert masked.count("\n") == code.count("\n") and mask_source(masked) == masked
    if not code.endswith("swordfish"):
        ast.parse(masked)


@pytest.mark.parametrize(
    "code",
    [
        'x = batch["image"].to("cuda:0")',
        'torch.save(model.state_dict(), f"runs/exp_2024-01-05/ckpt_{step:06d}.pt")',
        'print(f"step {i}: loss={loss.item():.4f}, {n} tokens, ms per token: {t:.1f}")',
        'print("epoch %d #%d" % (epoch, n), end="\\r")',
        'writer.add_scalar("train/top5_accuracy", a, step)',
        'from_pretrained("meta-llama/Llama-3.1-8B-Instruct", token=os.environ["HF_TOKEN"])',
        'timm.create_model("vit_base_patch16_224.augreg2_in21k_ft_in1k")',
        'login(token=os.getenv("HF_TOKEN"))',
        'get(url, headers={"Authorization": f"Bearer {token}"})',
        'tokenizer(text, pad_token="[PAD]", return_tensors="pt")',
        'best = min(rows, key=lambda row: row["loss"])',
        'for key in ("query", "key", "value"): f(key)',
        'einsum("bhqd,bhkd->bhqk", query, key)',
        'load("hf_dataset", "conv3x3", "224x224x3", "ResNet50V2BackboneWithFPN")',
        'sqlite3.connect("runs.db")',
        'get("http://localhost:8080/data?page=2")',
    ],
)
def test_harmless_source_stays_as_it_is(code):
    assert mask_source(code) == mask_code(code) == code


@pytest.mark.parametrize(
    "text",
    [
        "HTTPError: 403 for url: https://host/up?X-Amz-Signature=swordfish&b=2",
        "Max retries exceeded with url: /up?token=swordfish (Caused by None)",
        "can't reach redis://:swordfish@host:6379/0",
        "Incorrect API key provided: swordfish.",
        "Invalid token 'swordfish'",
        "the password is swordfish1",
        "Command '['cli', '--password', 'swordfish']' returned non-zero exit status 1.",
        "{'Authorization': 'Basic swordfish'}",
        "Invalid header value b'Bearer swordfish\\n'",
        "AWS_SECRET_ACCESS_KEY=swordfish is not valid",
        "-----BEGIN RSA PRIVATE KEY-----\nabcdefgh\nswordfish\n-----END RSA PRIVATE KEY-----",
        f"KeyError: '{HEX}'",
    ],
)
def test_a_secret_in_an_error_is_masked(text):
    masked = mask_text(text)
    assert "swordfish" not in masked and HEX not in masked and mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'pixel_values'",
        "'Qwen2ForCausalLM' object has no attribute 'fc'",
        pytest.param(repr(b"'\"" * 2000), id="bytes with many quotes"),
        'Missing key(s) in state_dict: "layer1.0.conv1.weight", "fc.bias".',
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "Function 'NativeBatchNormBackward0' returned nan values in its 0th output.",
        "No such file: '/home/me/ILSVRC2012_img_train/n01440764/n01440764_10026.JPEG'",
        "Token indices sequence length is longer than the maximum (600 > 512)",
        "/tmp/tmp8x_k2q9z/CIFAR10/20240105T120000/shard-000001.tar",
    ],
)
def test_an_ordinary_error_stays_as_it_is(text):
    assert mask_text(text) == text


def test_random_tokens_are_masked():
    draw, letters = random.Random(0), string.ascii_letters + string.digits
    for alphabet in ("0123456789abcdef", letters, letters + "-_", letters + "+/"):
        tokens = ["".join(draw.choices(alphabet, k=40)) for _ in range(500)]
        assert sum(token in mask_text(f"refused {token}.") for token in tokens) <= 2


@given(st.text("ab1 '\"\\\n#=:(){}[],`@/", max_size=40), st.sampled_from(["", "token=", "s3://"]))
def test_any_text_can_be_masked_and_keeps_its_lines(text, start):
    assert mask_source(start + text).count("\n") == text.count("\n")


def test_two_data_sets_stay_apart():
    assert mask_text(f"/data/{HEX}/train") != mask_text(f"/data/{HEX[::-1]}/train")


def test_a_line_is_masked_as_part_of_its_statement_and_before_it_is_cut(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(f'dict(password=str(\n    "swordfish"))\nlen("{"a " * 52}{HEX}")\n')
    code = compile(script.read_text(), str(script), "exec")
    assert frames.describe_point(code, 2).source == '"***"))'
    assert HEX[:6] not in frames.describe_point(code, 3).source


def everything_about(run, home, folder):
    for kind in KINDS:
        perfnb.export(run, f"{folder}/", to=kind)
    perfnb.compare(run, html=folder / "compared.html", display=False)
    tables = [pd.read_parquet(path).to_csv() for path in folder.rglob("*.parquet")]
    files = [p.read_bytes() for top in (home, folder) for p in top.rglob("*") if p.is_file()]
    return "".join(tables) + b"".join(files).decode(errors="replace")


SCRIPT = """
import time, torch, perfnb
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.randn(80, 8), 4):
    model(x).sum().backward(); optimizer.step()
    with perfnb.section("to https://me:swordfish@host"):
        time.sleep(0.02) or dict(token="swordfish", name="harmless")
    perfnb.log(**{"https://host?key=swordfish": 1})
raise OSError("403 for https://host/up?token=swordfish")
"""


@pytest.mark.filterwarnings("ignore:.*left out")
def test_no_secret_is_in_a_run_its_files_or_its_exports(home, tmp_path, capsys):
    (tmp_path / "job.py").write_text(SCRIPT)
    with pytest.raises(OSError, match="token=swordfish"), perfnb.profile() as run:
        runpy.run_path(str(tmp_path / "job.py"))
    assert run.error == "OSError: 403 for https://host/up?token=***"
    assert 'time.sleep(0.02) or dict(token="***", name="harmless")' in set(run.functions.source)
    assert run.sections.calls.to_dict() == {"to https://***@host": 20}
    shown = "".join(capsys.readouterr()) + repr(vars(run._record))
    assert "swordfish" not in shown + everything_about(run, home, tmp_path / "out")


def test_a_failed_callable_is_masked(home):
    def refused():
        raise OSError("Invalid token: swordfish")

    result = perfnb.bench({"a": list, "b": refused}, repeats=2, display=False)
    assert result._source.config["candidates"][1]["error"] == "OSError: Invalid token: ***"
    assert b"swordfish" not in (home / result.id / "run.json").read_bytes()


def test_an_older_run_is_masked_when_it_is_read(home, tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1", home)
    line = 'push(token="swordfish")'
    for path in (home / "a988f24a").rglob("run.json"):
        header = json.loads(path.read_text())
        header["error"] = header["notes"]["new"] = "no https://host?sig=swordfish"
        header["config"] |= {"data": "s3://a:swordfish@b", "new": ["--token", "swordfish"]}
        header["config"]["nested"] = {"api_key": "swordfish"}
        path.write_text(json.dumps(header))
    for path in (home / "a988f24a").rglob("diagnosis.json"):
        content = json.loads(path.read_text())
        content["frames"][0][4] = line
        where = f"`{line}  # swordfish` (job.py, line 9)"
        finding = {"kind": "stall", "share": 0.5, "cause": "", "gain": 2.0}
        content["findings"] = [finding | {"where": where, "message": where, "fix": line}]
        path.write_text(json.dumps(content))
    run = perfnb.load("a988f24a")
    assert run.findings[0].fix == 'push(token="***")' and run.config["data"] == "s3://***@b"
    assert "swordfish" not in perfnb.runs().to_csv() + repr(run._record)
    assert "swordfish" not in everything_about(run.id, tmp_path / "none", tmp_path / "out")


def test_a_run_is_found_by_the_name_it_was_given_and_keeps_its_settings():
    name = "data=https://me:swordfish@host/x"
    run = jobs.train(jobs.classifier(), jobs.loader(), name=name)
    assert perfnb.load(name).id == run.id and run.name == "data=https://***@host/x"
    assert "***" not in repr((run.config, run.notes, run.environment))
