"""Bad arguments, and where the binary is found."""

import sys

import pytest
from orihon.ray import app
from orihon.ray._binary import find_binary
from ray import serve


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": ""}, "model: String should have at least 1 character"),
        ({"replicas": "2"}, "replicas: unknown; the arguments are model, args"),
        ({"cpus": "many"}, "cpus: Input should be a valid number"),
        ({"gpus": -1}, "gpus: Input should be greater than or equal to 0"),
        ({"min_replicas": 3, "max_replicas": 2}, "max_replicas is below min_replicas"),
        ({"args": "--port=9"}, "args: leave out --port"),
        ({"args": ["--threads", 4]}, "args: leave out --threads"),
        ({"args": "--tokenizer 'a"}, "args: No closing quotation"),
        ({"workers": "0..1,2..2"}, "workers: '2..2' is neither auto nor A..B"),
        ({"worker_gpus": 1}, "need workers"),
        ({"workers": "auto", "worker_gpus": 2}, "one for each GPU"),
        ({"workers": "auto", "gpus": 1}, "use worker_gpus"),
    ],
)
def test_a_bad_argument_is_named(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        app({"model": "m", **arguments})


def test_an_error_does_not_quote_the_key():
    with pytest.raises(ValueError, match="model: Field required") as raised:
        app({"args": "--api-key secret"})
    assert "secret" not in str(raised.value)


def test_the_binary_is_the_argument_then_the_variable_then_beside_python_then_on_path(
    tmp_path, monkeypatch
):
    places = [tmp_path / name / "orihon" for name in ["argument", "variable", "python", "path"]]
    for place in places:
        place.parent.mkdir()
        place.touch(0o700)
    argument, variable, beside, on_path = places
    monkeypatch.setenv("ORIHON", str(variable))
    monkeypatch.setattr(sys, "executable", str(beside.with_name("python")))
    monkeypatch.setenv("PATH", str(on_path.parent))

    assert find_binary(str(argument)) == str(argument)
    assert find_binary(None) == str(variable)
    variable.unlink()
    with pytest.raises(FileNotFoundError, match="variable/orihon is not a program"):
        find_binary(None)
    monkeypatch.delenv("ORIHON")
    assert find_binary(None) == str(beside)
    beside.unlink()
    assert find_binary(None) == str(on_path)
    on_path.unlink()
    with pytest.raises(FileNotFoundError, match="nor on PATH"):
        find_binary(None)


def test_a_server_that_cannot_start_fails_the_deployment_with_its_own_words(application):
    with pytest.raises(RuntimeError, match="Failed to update"):
        serve.run(app({"model": "random:tiny", "args": "--bogus"}))
    status = serve.status().applications["default"].deployments["Replica"]
    assert "unexpected argument '--bogus'" in status.message
