"""Every name, command, flag and variable that a released manual offered. Never remove one."""

import inspect
import pkgutil
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer

ROOT = Path(__file__).parent.parent
PACKAGES = "quantdock", "vllm_plugin", "tgi_layers", "rotorquant_weights"

# Parameters in order; those after * are passed by keyword.
FUNCTIONS = {
    "quantdock:load_model": "path * dtype device_map revision zero_points dequantize "
    "trust_remote_code options",
    "quantdock:load_linear": "checkpoint name * device dtype revision zero_points kernel",
    "quantdock.synthetic:random_weight": "out_features in_features bits group_size * act_order "
    "symmetric rotation seed device",
    "rotorquant_weights:load_quantized_package": "path",
    "rotorquant_weights:dequantize_to_state_dict": "pkg dtype device",
}
COMMANDS = {
    "quantize": "--output -o --method --bits --group-size --symmetric --rotation --calibration "
    "--samples --recipe --replay --device --overwrite --revision --trust-remote-code",
    "convert": "--to --output -o --dtype --verify --generate --overwrite --revision --zero-points",
    "inspect": "--capability --json --revision --zero-points",
    "eval": "--text --baseline --windows --window-length --dtype --json --revision --zero-points "
    "--trust-remote-code",
    "chat": "--prompt --system --max-new-tokens --dtype --revision --zero-points "
    "--trust-remote-code",
}
RECIPE_KEYS = (
    "method bits group_size symmetric layers samples sequence_length held_out seed rotation "
    "initialization let epochs lwc_lr let_lr augmented_loss error_feedback tuning_epochs"
)
VARIABLES = "CPU_ISA KERNEL PLAN TGI TGI_QUANTIZE ZERO_POINTS"
FILES = {
    "configs/recipes/{}.yaml": "marlin mixed paper quick thorough",
    "configs/serve/{}.yaml": "cpu gemma-2-27b-two-t4 gemma-2-9b-t4 gemma-2-quick-start gemma-3-t4",
    "configs/tgi/{}.env": "awq-ipex-cpu omniquant omniquant-gemma2-t4 rotorquant",
    "benchmarks/{}.py": "convert cpu_kernels cpu_quality cpu_serving gpu_decode gpu_experts "
    "gpu_kernels gpu_plot load quality quantize_block",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_parameters(name):
    found = inspect.signature(pkgutil.resolve_name(name)).parameters
    in_order, _, by_keyword = (part.split() for part in FUNCTIONS[name].partition("*"))
    assert list(found)[: len(in_order)] == in_order
    assert set(by_keyword) <= set(found)
    added = [each for key, each in found.items() if key not in in_order + by_keyword]
    assert all(each.default is not each.empty for each in added)


def test_errors_keep_their_bases():
    import quantdock

    assert issubclass(quantdock.QuantdockError, ValueError)
    assert issubclass(quantdock.CheckpointWarning, Warning)


@pytest.mark.parametrize("module", ["hf", "gptqmodel"])
def test_the_modules_that_act_on_import_remain(module):
    assert module in {each.name for each in pkgutil.iter_modules([ROOT / "quantdock"])}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_flags(command):
    from quantdock.cli import app

    parameters = typer.main.get_command(app).commands[command].params
    assert set(COMMANDS[command].split()) <= {flag for each in parameters for flag in each.opts}


def test_the_version_flag_remains(cli):
    import quantdock

    assert cli("--version")[:2] == (0, f"quantdock {quantdock.__version__}\n")


@pytest.mark.parametrize("program", ["quantdock", "quantdock-tgi"])
def test_programs_are_installed(program):
    assert callable(entry_points(group="console_scripts")[program].load())


def test_recipes_keep_their_keys():
    from quantdock.quantize.recipe import Recipe

    assert set(RECIPE_KEYS.split()) <= set(Recipe.model_fields)


def test_kernels_keep_their_names():
    from quantdock.kernels import kernel_named

    names = ["cuda", "cpu", "cpu-exact", "ipex", "reference"]
    assert [kernel_named(name).name for name in names] == names


def test_engines_keep_our_methods():
    from tgi_layers.methods import OUR_METHODS
    from vllm_plugin.routing.claim import QUANTIZATION_NAMES

    assert {"omniquant", "rotorquant", "awq-ipex"} <= set(OUR_METHODS)
    assert {"omniquant", "rotorquant", "awq-ipex", "awq_ipex"} <= set(QUANTIZATION_NAMES)


def test_variables_are_still_read():
    """What each one does is tested beside the code that reads it."""
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    found = {
        name for path in sources for name in re.findall(r'"QUANTDOCK_(\w+)"', path.read_text())
    }
    assert set(VARIABLES.split()) <= found


@pytest.mark.parametrize("pattern", FILES)
def test_files_that_the_manual_names_remain(pattern):
    missing = [
        name for name in FILES[pattern].split() if not (ROOT / pattern.format(name)).exists()
    ]
    assert not missing
