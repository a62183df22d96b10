"""A real server with the CPU device: tuning through it, and what it refuses."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import grpc
import msgspec
import numpy as np
import pytest
from helpers import CPU, assert_right, cpu_info, normal, numpy_dense
from remote_helpers import Processes, assert_whole
from simulated_device import SimulatedMeasurer
from test_measurer import PROBLEM, RIGHT, measure, program

import autotune
from autotune import ops
from autotune.cli import main
from autotune.logs.files import read_logs
from autotune.measure.placement import Placement
from autotune.measure.protocol import Problem
from autotune.measure.remote import wire
from autotune.measure.remote.measurer import Shipment
from autotune.measure.rpc import access, store
from autotune.spec.errors import AutotuneError, DeviceMemoryError
from autotune.spec.program import Buffer

DENSE = "dense:m=16,n=32,k=24"
TOKEN = "a token for tests"
HEADERS = {"authorization": f"Bearer {TOKEN}", "autotune-protocol": "1"}
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    cache = tmp_path_factory.mktemp("server-cache")
    with Processes() as processes:
        limits = ("--max-message-mb", 1, "--max-memory-mb", 4096, "--max-timeout", 40)
        started = processes.server("--target", CPU, *limits, AUTOTUNE_TOKEN=TOKEN, AUTOTUNE_CACHE_DIR=str(cache))
        started.cache = cache
        yield started


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_TOKEN", TOKEN)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path))


def connect(server, timeout=30):
    return closing(Placement(rpc=server.address).open(timeout))


def call(server, method, *messages, headers=HEADERS):
    payloads = [each if isinstance(each, bytes) else wire.encode(each) for each in messages]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            send = channel.stream_unary(f"/autotune.Device/{method}")
            return Code.OK, send(iter(payloads), timeout=60, metadata=list(headers.items()))
        except grpc.RpcError as error:
            return error.code(), error.details()


def uploads(server):
    return server.errors.read_text().count("Received a task")


def compiled(server):
    return set((server.cache / "kernels").glob("*/*"))


def error_of(capsys, *arguments):
    status, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    return status, err


def test_tune_remotely_then_apply_locally(server, capsys):
    before = uploads(server)
    no_device = "import sys; sys.modules.update(pyopencl=None, cuda=None); from autotune.cli import main; exit(main())"
    arguments = ["tune", DENSE, "--trials", "3", "--tuner", "random", "--rpc", server.address, "--json"]
    [tuned] = json.loads(subprocess.check_output([sys.executable, "-c", no_device, *arguments]))
    assert_whole("autotune.log", 3, cpu_info().name)
    assert uploads(server) == before + 1

    x, w = normal(16, 24), normal(32, 24)
    with autotune.apply_best("autotune.log", strict=True):
        assert autotune.explain(DENSE, CPU).knobs == tuned["knobs"]
        assert_right(ops.dense(x, w, target=CPU), numpy_dense(x, w))

    assert main(["bench", DENSE, "--rpc", server.address, "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["schedule"], row["tuned"] > 0, row["default"] > 0) == (tuned["schedule"], True, True)
    assert row["peer"] in ("numpy", "onnxruntime")
    assert row["ratio"] == row["peer_seconds"] / row["tuned"]


def test_a_users_definition_and_template_tune_on_a_server_that_never_saw_them(server):
    @autotune.workload
    def two_results(n: int):
        x = autotune.tensor("x", n)
        return autotune.compute(n, lambda i: x[i] * 2), autotune.compute(n, lambda i: x[i] + 1, dtype="float16")

    @autotune.template(two_results, target="opencl")
    def forgetful(task, knobs):
        text = "__kernel void one(__global float* x, __global float* a, __global ushort* b) { a[0] = x[0] * 2; }"
        return autotune.Source(text, name="one", grid=1, block=1)

    [result] = autotune.tune([two_results(1)], trials=9, rpc=server.address, progress=False)
    statuses = {entry.record.config.schedule: entry.record.result.status for entry in read_logs(["autotune.log"])}
    assert statuses == {result.schedule: "ok", "two_results.forgetful": "wrong_result"}


def test_a_workload_that_the_server_does_not_know_is_timed_with_no_peer(server):
    with connect(server) as measurer:
        reply = measurer.compare_with_peers(PROBLEM, [program(RIGHT)], "doubled:n=1000")
    assert ([each.status for each in reply.measurements], reply.peers, reply.note) == (["ok"], [], "")


def test_devices(server, capsys):
    assert main(["devices", "--rpc", server.address, "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["target"], row["device"], row["available"]) == (server.address, cpu_info().name, True)
    assert "4096 MB, and 40 s" in row["note"]


def test_the_server_imports_no_search_and_no_template():
    script = "import sys, autotune.cli, autotune.jobs.served_peers, autotune.measure.rpc.server;"
    script += "print({'xgboost', 'autotune.templates', 'autotune.language', 'autotune.search'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_kernel_that_crashes_or_hangs_costs_one_trial(server):
    with connect(server) as patient, connect(server, timeout=1) as hasty:
        assert measure(patient, "*(volatile __global float*)8 = x[0];").status == "runtime_error"
        hung = measure(hasty, "while (1) ((volatile __global float*)out)[0] = 1;")
        assert (hung.status, hung.message) == ("timeout", "no answer in 1 s")
        assert measure(patient, RIGHT).status == "ok"


def test_two_tuners_never_time_at_once(server):
    hang = program("while (1) ((volatile __global float*)out)[0] = 1;")
    with connect(server, timeout=1) as first, connect(server, timeout=1) as second:
        assert first.submit(PROBLEM, [hang])[0].result().status == "timeout"  # compiled, from here on
        start = time.monotonic()
        futures = [tuner.submit(PROBLEM, [hang])[0] for tuner in (first, second)]
        ends = [time.monotonic() for future in as_completed(futures) if future.result().status == "timeout"]
    # Each holds the device for a whole second. Load can only make this longer.
    assert len(ends) == 2
    assert ends[1] - start >= 2


def test_inputs_over_the_message_limit_cross_once_in_chunks(server):
    x = normal(600_000)
    problem = Problem({"x": x.view(np.uint8).data}, (x * 2).view(np.uint8).data, "float32", 5e-5)
    buffers = (Buffer("x", x.nbytes, "input"), Buffer("out", x.nbytes, "output"))
    doubling = replace(program(RIGHT.replace("1000", "600000")), buffers=buffers)
    before = uploads(server)
    with connect(server) as measurer:
        assert [future.result().status for future in measurer.submit(problem, [doubling] * 4)] == ["ok"] * 4
        assert measurer.compare(problem, [doubling]).result()[0].status == "ok"
    assert uploads(server) == before + 1


@pytest.mark.parametrize(("token", "cause"), [("", "the token is missing"), ("another", "the token is wrong")])
def test_a_bad_token_is_refused_before_anything_is_compiled(server, monkeypatch, capsys, token, cause):
    shipment = Shipment.of(PROBLEM, cpu_info())
    assert call(server, "Upload", shipment.header, *(wire.Chunk(bytes(part)) for part in shipment.parts))[0] == Code.OK
    before = compiled(server)
    headers = {"autotune-protocol": "1"} | ({"authorization": f"Bearer {token}"} if token else {})
    trials = wire.Trials(shipment.header.key, [program(f"{RIGHT} /* {cause} */")], 30)
    assert call(server, "Measure", trials, headers=headers)[0] == Code.UNAUTHENTICATED
    monkeypatch.setenv("AUTOTUNE_TOKEN", token)
    status, err = error_of(capsys, "tune", DENSE, "--rpc", server.address)
    assert (status, cause in err, compiled(server)) == (2, True, before)
    assert call(server, "Measure", trials)[0] == Code.OK
    assert compiled(server) > before


def test_another_protocol_is_named(server, monkeypatch, capsys):
    monkeypatch.setattr(wire, "PROTOCOL", 2)
    status, err = error_of(capsys, "tune", DENSE, "--rpc", server.address)
    assert (status, "speaks protocol 2 and the device's side 1" in err) == (2, True)


def test_fields_from_a_later_release_are_ignored(server):
    code, reply = call(server, "Describe", {"problems": [], "priority": 3})
    assert (code, wire.decode(reply, wire.Offer).device) == (Code.OK, cpu_info())


def test_malformed_and_oversized_messages_are_refused_and_the_server_goes_on(server):
    header = Shipment.of(PROBLEM, cpu_info()).header
    fields, right = msgspec.structs.asdict(header), program(RIGHT)
    trials = {"problem": "unknown", "programs": [right], "timeout": 1}
    cases = [
        (Code.INVALID_ARGUMENT, "Describe", b"\xc1 not MessagePack"),
        (Code.INVALID_ARGUMENT, "Measure", wire.encode(trials)[:-9]),
        (Code.INVALID_ARGUMENT, "Measure", trials | {"programs": []}),
        (Code.INVALID_ARGUMENT, "Measure", trials | {"timeout": float("nan")}),
        (Code.INVALID_ARGUMENT, "Measure", trials | {"programs": [replace(right, buffers=())]}),
        (Code.INVALID_ARGUMENT, "Upload"),
        (Code.INVALID_ARGUMENT, "Upload", fields | {"dtype": "object"}),
        (Code.INVALID_ARGUMENT, "Upload", fields | {"expected_bytes": -4}),
        (Code.INVALID_ARGUMENT, "Upload", header, wire.Chunk(bytes(7999))),
        (Code.INVALID_ARGUMENT, "Upload", header, wire.Chunk(bytes(8001))),
        (Code.NOT_FOUND, "Measure", trials | {"problem": header.key}),
        (Code.UNAVAILABLE, "Upload", fields | {"model": "another"}),
        (Code.UNIMPLEMENTED, "Reboot", b""),
        (Code.OUT_OF_RANGE, "Measure", trials | {"timeout": 41}),
        (Code.RESOURCE_EXHAUSTED, "Measure", bytes(2 << 20)),
        (Code.RESOURCE_EXHAUSTED, "Upload", fields | {"expected_bytes": 1 << 40}),
    ]
    assert [call(server, *request)[0] for _, *request in cases] == [code for code, *_ in cases]
    with connect(server) as measurer:
        assert measure(measurer, RIGHT).status == "ok"


def test_a_program_over_a_limit_is_no_measurement(server):
    right = program(RIGHT)
    with connect(server) as measurer:
        greedy = replace(right, buffers=(*right.buffers, Buffer("spare", 5 << 30, "scratch")))
        with pytest.raises(DeviceMemoryError, match="--max-memory-mb is 4,096"):
            measurer.submit(PROBLEM, [greedy])[0].result()
        with pytest.raises(DeviceMemoryError, match="larger than max"):
            measure(measurer, RIGHT + " " * (2 << 20))


def test_a_dead_tuners_memory_is_given_back(monkeypatch):
    measurer = SimulatedMeasurer("Simulated A", 0, None)
    held = store.Store(measurer, 300_000)
    first, second = (Shipment.of(PROBLEM, measurer.device) for _ in range(2))
    held.receive(first.header, first.parts)
    held.drop_abandoned()
    with pytest.raises(DeviceMemoryError):
        held.receive(second.header, second.parts)
    monkeypatch.setattr(store, "LEASE_SECONDS", -1)
    held.drop_abandoned()
    held.receive(second.header, second.parts)
    with pytest.raises(store.UnknownProblem):
        held.start(wire.Trials(first.header.key, [program(RIGHT)], 1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune {dense} --rpc 127.0.0.1", "HOST:PORT"),
        ("tune {dense} --rpc {address},{address}", "once for each server"),
        ("tune {dense} --rpc {address} --cluster local", "not both"),
        ("tune {dense} --rpc {address} --timeout 41", "--max-timeout"),
        ("tune {dense} --rpc {address} --target cuda", "no device matches cuda"),
        ("tune {dense} --rpc {address} --target cdua", "did you mean 'cuda'"),
        ("tune {dense} --rpc {address} --tls-ca missing.pem", "cannot read missing.pem"),
        ("tune {dense} --rpc {address} --device-wait soon", "such as 90s"),
        ("tune {dense} --cluster 127.0.0.1:port", "cannot use the Dask cluster"),
        ("tune {dense} --device H100", "goes with --rpc"),
        ("bench {dense} --rpc {address} --torch-compile", "does not go with"),
        ("serve --tls-key key.pem", "go together"),
        ("serve --target opencl:cpu --port {port}", "cannot listen"),
    ],
)
def test_bad_input_is_one_line_and_status_2(server, capsys, arguments, cause):
    filled = arguments.format(dense=DENSE, address=server.address, port=server.address.rpartition(":")[2])
    status, err = error_of(capsys, *filled.split())
    assert (status, cause in err) == (2, True), err


def test_a_port_with_no_server_says_how_to_start_one(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, err = error_of(capsys, "tune", DENSE, "--rpc", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, "nothing listens there; start `autotune serve`" in err) == (1, True)


@pytest.mark.parametrize(("library", "flag", "extra"), [("grpc", "--rpc", "rpc"), ("dask", "--cluster", "cluster")])
def test_a_missing_extra_names_its_command(server, library, flag, extra):
    script = f"import sys; sys.modules[{library!r}] = None; from autotune.cli import main; exit(main())"
    where = server.address if extra == "rpc" else "local"
    done = subprocess.run([sys.executable, "-c", script, "tune", DENSE, flag, where], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert f'pip install ".[{extra}]"' in done.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "gpu.invalid"])
def test_plain_text_beyond_loopback_must_be_asked_for(host):
    with pytest.raises(AutotuneError, match="give TLS, or --insecure"):
        access.Address(host, 1).allow_plain_text(False, "TLS")
    access.Address(host, 1).allow_plain_text(True, "TLS")
    assert all(access.Address.parse(text).is_loopback for text in ("localhost:1", "[::1]:1", "127.0.0.1:1"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_a_token_that_the_server_wrote(server, monkeypatch, capsys):
    monkeypatch.delenv("AUTOTUNE_TOKEN")
    plain_address = server.address
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", "key", "-out", "cert"], check=True, capture_output=True)
    with Processes() as processes:
        server = processes.server("--target", CPU, "--tls-cert", "cert", "--tls-key", "key")
        assert server.address.startswith("127.0.0.1:")
        assert access.token_path().is_relative_to(Path.cwd())
        assert access.token_path().stat().st_mode & 0o777 == 0o600
        with closing(Placement(rpc=server.address, tls_ca="cert").open(30)) as measurer:
            assert measure(measurer, RIGHT).status == "ok"
        mistakes = {
            "expects TLS (--tls-ca)": [server.address],
            "does not use TLS": [plain_address, "--tls-ca", "cert"],
            "for another name": [server.address.replace("127.0.0.1", "localhost"), "--tls-ca", "cert"],
        }
        for cause, where in mistakes.items():
            status, err = error_of(capsys, "tune", DENSE, "--rpc", *where)
            assert (status, cause in err) == (1, True), err
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    assert access.find_or_make_token() == access.token_path().read_text().strip()
    access.token_path().chmod(0o644)
    with pytest.raises(AutotuneError, match="other users"):
        access.find_token()
