import json
import random
import subprocess
import sys

import pytest

from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import inspect_checkpoint, open_checkpoint
from moray_worker.startup.loading import plan_ranks
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES, REAL_CONFIGS, write_checkpoint
from tests.support.tokenizer import END_OF_TURN_ID, EOS_ID


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_opening_a_checkpoint_loads_no_torch(tmp_path):
    code = "import sys, moray_worker.describe.metadata as m; m.open_checkpoint(sys.argv[1]); "
    code += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, write_checkpoint(tmp_path, "llama")], check=True)


def test_real_stop_ids_and_quantisation():
    gpt_oss = open_checkpoint(REAL_CONFIGS / "gpt-oss-20b", weights=False)
    assert gpt_oss.stop_token_ids == (200002, 199999, 200012)
    assert gpt_oss.quantization.scheme_of("model.layers.3.mlp.experts.down_proj") == "mxfp4"
    assert gpt_oss.quantization.scheme_of("model.layers.3.self_attn.q_proj") is None
    nemotron = open_checkpoint(REAL_CONFIGS / "nemotron-3-nano-30b-a3b-nvfp4", weights=False)
    assert (nemotron.stop_token_ids, nemotron.quantization.kv_cache) == ((2, 11), "fp8")
    assert nemotron.quantization.scheme_of("backbone.layers.4.mixer.in_proj") is None
    assert nemotron.quantization.scheme_of("backbone.layers.44.mixer.in_proj") == "nvfp4"


@pytest.mark.parametrize("name", ["falcon-h1", "qwen"])
def test_a_model_stops_at_the_end_of_a_turn_though_its_configs_do_not_say_so(tmp_path, name):
    folder = write_checkpoint(tmp_path, name)
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).stop_token_ids == (EOS_ID, END_OF_TURN_ID)


def test_files_with_a_byte_order_mark_and_crlf_read_the_same(tmp_path):
    folder = write_checkpoint(tmp_path / "with [odd] name", "nemotron-h", shards=2)
    clean = open_checkpoint(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b" \r\n")
    assert open_checkpoint(str(folder)) == clean


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"model_type": "bert"}, "unknown architecture .*bert"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "unknown .*TokenClassification"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type must be one of .*longrope"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type must be one of .*dynamic"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_type is missing"),
        ("llama", {"rope_theta": None}, "rope_theta is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act .*gelu"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads must divide"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quant_method .*hqq"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "num_hidden_layers must be 1"),
        ("gpt-oss", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("nemotron-h", {"hybrid_override_pattern": "MEM*EX"}, 'hybrid_override_pattern .*"X"'),
        ("nemotron-h", {"time_step_limit": [0.1, 1]}, "time_step_limit"),
        ("nemotron-h", {"n_group": 2}, "n_group"),
        ("falcon-h1", {"key_multiplier": None}, "key_multiplier is missing"),
        ("falcon-h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
    ],
    ids=str,
)
def test_a_config_that_is_not_understood_is_refused(tmp_path, name, fields, message):
    change_config(write_checkpoint(tmp_path, name), **fields)
    with pytest.raises(StartupError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", [*FAMILIES, *MORE_FAMILIES])
def test_any_value_in_any_field_is_accepted_or_refused_in_one_line(tmp_path, name):
    folder = write_checkpoint(tmp_path, name)
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config", {}) | config
    values = [None, True, -1, 0, 1, 3, 0.5, 1e300, float("nan"), 10**400, "", "a\nb", [], [[]], {}, {"a": 1}]
    choose, refusals = random.Random(0), 0
    for field in config:
        for value in choose.sample(values, 8):
            (folder / "config.json").write_text(json.dumps(config | {field: value}))
            try:
                for shard in plan_ranks(open_checkpoint(folder), 2):
                    list(shard.reads())
            except StartupError as error:
                assert "\n" not in str(error)
                refusals += 1
    assert refusals > 50


def test_an_adapter_is_told_how_to_be_merged_and_a_merged_model_loads(tmp_path):
    (write_checkpoint(tmp_path, "llama") / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    open_checkpoint(tmp_path)
    for name in "model.safetensors", "config.json":
        (tmp_path / name).unlink()
        with pytest.raises(StartupError, match=r"is a LoRA adapter.*merge_and_unload"):
            open_checkpoint(tmp_path)


def test_a_missing_or_unreadable_folder_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"no folder .*absent"):
        open_checkpoint(str(tmp_path / "absent"))
    with pytest.raises(StartupError, match=r"config\.json is missing"):
        open_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(StartupError, match=r"cannot read .*config\.json"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), r"\.bin weights"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        (lambda file: file.write_bytes((2**26).to_bytes(8, "little") + file.read_bytes()[8:]), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
    ],
)
def test_bad_weight_files_are_refused_before_any_rank_starts(tmp_path, damage, message):
    damage(write_checkpoint(tmp_path, "llama") / "model.safetensors")
    inspect_checkpoint(EngineSettings(model=str(tmp_path), load_format="dummy"))
    with pytest.raises(StartupError, match=message):
        inspect_checkpoint(EngineSettings(model=str(tmp_path)))


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    folder = write_checkpoint(tmp_path, "llama")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(StartupError, match="not a safetensors file beside it"):
        open_checkpoint(folder)
