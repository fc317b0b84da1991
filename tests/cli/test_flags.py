import typer
from typer.testing import CliRunner

import tests.support.rpc
from imatrix.cli.flags import with_options
from imatrix.options.engine import EngineOptions

rpc_server = tests.support.rpc.rpc_server


def received(*arguments):
    app, calls = typer.Typer(), []

    @app.command()
    @with_options("evaluate")
    def command(name: str, options, count: int = 3):
        calls.append((name, options, count))

    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    return calls[0]


def test_a_command_gets_only_the_options_that_were_given():
    assert received("x") == ("x", {}, 3)
    found = received("x", "--from-chunk", "0", "-cmoe", "--count", "1")
    assert found == ("x", {"cpu_moe": True, "from_chunk": 0}, 1)


def test_llama_cpps_short_spellings_make_the_same_options_as_keywords():
    line = "x -ngl 0 -nkvo -ot a=CPU -ot b=CPU,c=CPU -ts 3,1 -mg 1 -sm row -fa off -ub 8 -b 16"
    assert EngineOptions(**received(*line.split())[1]) == EngineOptions(
        n_gpu_layers=0,
        no_kv_offload=True,
        override_tensor=["a=CPU", "b=CPU", "c=CPU"],
        tensor_split=[3, 1],
        main_gpu=1,
        split_mode="row",
        flash_attn=False,
        ubatch_size=8,
        batch_size=16,
    )


def test_devices_are_listed_without_a_model(cli, rpc_server):
    done = cli("--list-devices", "--rpc", rpc_server)
    assert done.returncode == 0, done.stderr
    assert f"GiB free), buffer RPC1[{rpc_server}]" in done.stdout
