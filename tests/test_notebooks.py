"""The worked notebooks, run in a real kernel. tests/browser runs the explorer's."""

import nbformat
import pytest
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient

from ckptlab import bundled

# What each notebook's text says that its outputs show.
SHOWS = {
    "choose-a-layout": ["all fit", "on 16 ranks"],
    "export-for-inference": ["LlamaForCausalLM", "self_attn.q_proj.weight"],
    "find-what-is-wrong": ["bad-latest", "/global_step3\n"],
    "from-spike-to-restart": ["Sampled: 1", "layer 2 left", "2.mlp.down_proj", "Restart from checkpoint-50"],
    "paddle-sharding-programs": ["Empty DataFrame", "all_reduce"],
    "pandas-on-the-frames": ["replica", "tensor(["],
    "resume-on-other-gpus": ["master {'equal': 21}", "exp_avg_sq {'equal': 21}"],
}
NAMES = sorted({path.stem for path in bundled.notebook("explore").parent.glob("*.ipynb")} - {"explore"})


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all, since importing torch takes longer than any notebook."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
        for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
        manager.start_kernel()
    yield manager
    manager.shutdown_kernel()


def shown(output):
    data = output.get("data", {})
    figure = data.get("application/vnd.plotly.v1+json", {})
    return output.get("text", "") + data.get("text/plain", "") + str(figure.get("layout", ""))


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_shows_what_it_says_and_leaves_nothing_behind(kernel, tmp_path, name):
    notebook = nbformat.read(bundled.notebook(name), as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)

    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n__import__('os').chdir({str(tmp_path)!r})"))
    client = NotebookClient(notebook, km=kernel, timeout=300, startup_timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()

    text = "\n".join(shown(output) for cell in notebook.cells for output in cell.get("outputs", ()))
    assert [expected for expected in SHOWS[name] if expected not in text] == []
    assert "Empty DataFrame" not in text or "Empty DataFrame" in SHOWS[name]
    assert not list(tmp_path.iterdir())
