import json

import pytest

from multigpu.backend.cuda.inventory import Gpu, Inventory, take_inventory
from multigpu.cli import doctor, installation
from multigpu.cli.main import main
from multigpu.runtime.monitoring.telemetry import named

HOPPER = Gpu("H100", 80 * 2**30, (9, 0), "0:1")


def test_a_healthy_cluster(command, cluster):
    status, out, _ = command("doctor --json")
    checks = {check["name"]: check for check in json.loads(out)["checks"]}
    assert status == 0 and json.loads(out)["ok"]
    assert all(checks[f"worker {d['worker']}"]["status"] == "ok" for d in cluster.devices)
    assert checks["transport"]["status"] == "ok"
    if len(cluster.devices) > 1:
        assert checks["link 0 to 1"]["status"] == checks["solve"]["status"] == "ok"
    assert any(name.startswith("GPU 0 on") for name in checks) == (cluster.backend == "cuda")


def test_a_device_that_computes_wrongly_fails(command, monkeypatch):
    monkeypatch.setattr(doctor, "_exercise", named("exercise")(lambda backend: float("nan")))
    status, out, err = command("doctor --workers 1")
    assert (status, err) == (1, "multigpu: 1 check failed: worker 0\n")
    assert "fix: do not use this device" in out


def test_a_cluster_that_is_not_there_fails(tmp_path, capsys):
    assert main(["doctor", "--scheduler", str(tmp_path / "absent.json")]) == 1
    assert "no scheduler file" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("inventory", "packages", "expected"),
    [
        (None, [], ("driver", "failed", "--gpus all")),
        (Inventory((11, 8), [HOPPER], {}), [], ("driver", "failed", "CUDA 12 or later")),
        (Inventory((13, 0), [], {}), [], ("GPUs", "failed", "nvidia-smi")),
        (Inventory((13, 0), [HOPPER], {}), [], ("GPU libraries", "failed", "multigpu[cuda13]")),
        (
            Inventory((12, 4), [HOPPER], {}),
            ["cupy-cuda13x"],
            ("GPU libraries", "failed", 'new environment, pip install "multigpu[cuda12]"'),
        ),
        (Inventory((13, 0), [HOPPER] * 2, {(0, 1): None}), [], ("links", "warning", "topo")),
    ],
)
def test_each_lack_has_its_remedy(monkeypatch, inventory, packages, expected):
    monkeypatch.setattr(installation, "take_inventory", lambda: inventory)
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    found = {f.name: f for f in installation._cuda(dict.fromkeys(packages, "1"), wanted=True)}
    name, status, fix = expected
    assert found[name].status == status and fix in found[name].fix


@pytest.mark.parametrize(
    ("packages", "status", "text"),
    [
        ([], "ok", "not installed; it is optional"),
        (["nvidia-cusolvermp-cu12"], "ok", "nvidia-cusolvermp-cu12 1"),
        (["nvidia-cusolvermp-cu13"], "warning", "not used with CUDA 12"),
    ],
)
def test_it_says_whether_cusolvermp_is_installed(monkeypatch, packages, status, text):
    monkeypatch.setattr(installation, "take_inventory", lambda: Inventory((13, 0), [HOPPER], {}))
    installed = dict.fromkeys(["cupy-cuda12x", *packages], "1")
    (found,) = (f for f in installation._cuda(installed, wanted=True) if f.name == "cuSOLVERMp")
    assert found.status == status and text in found.detail
    assert ("[cusolvermp12]" in str(found)) == ("nvidia-cusolvermp-cu12" not in packages)


@pytest.mark.gpu
def test_the_inventory_agrees_with_cupy():
    from cupy.cuda import Device, runtime

    inventory, properties = take_inventory(), runtime.getDeviceProperties(0)
    assert inventory.cuda[0] == runtime.driverGetVersion() // 1000
    assert len(inventory.gpus) == runtime.getDeviceCount()
    name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
    assert inventory.gpus[0] == (
        name,
        properties["totalGlobalMem"],
        capability,
        Device(0).pci_bus_id,
    )
