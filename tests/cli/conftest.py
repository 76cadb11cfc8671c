import pytest

from multigpu.cli.main import main


@pytest.fixture
def command(cluster, tmp_path, monkeypatch, capsys):
    """Runs a command line on the shared cluster, in an empty folder: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = [word for argument in arguments for word in argument.split()]
        status = main([*words, "--scheduler", cluster.client.scheduler.address])
        return status, *capsys.readouterr()

    return run
