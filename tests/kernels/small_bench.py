"""The kernels' benchmark on small cases, on CPU. Every graph takes 40 µs."""

from moray.bench.kernels import dense, scan, shapes, ssu
from moray.bench.kernels.report import Report
from moray.bench.kernels.rig import Rig
from moray.bench.kernels.run import choose_parts, run_parts
from moray_kernels import DeltaNetShape, MambaShape
from moray_kernels.cuda.profiling import Ceilings
from tests.kernels.inputs import CPU


def small_bench(monkeypatch, peers):
    sizes = {"heads": 2, "head_size": 16, "groups": 1, "state_size": 16}
    monkeypatch.setitem(dense.SHAPES, "nemotron", ((48, 64),))
    monkeypatch.setitem(shapes.RECURRENT_SHAPES, "nemotron", MambaShape(**sizes))
    monkeypatch.setitem(shapes.RECURRENT_SHAPES, "qwen-35b", DeltaNetShape(**sizes))
    monkeypatch.setattr(dense, "TOKENS", (3,))
    monkeypatch.setattr(ssu, "BATCHES", {MambaShape: (5,), DeltaNetShape: (3,)})
    monkeypatch.setattr(scan, "SIZES", ((2, 8),))

    def run_on(backend, ops, as_json=True, model="nemotron"):
        rig = Rig(CPU, Ceilings(1e9, 1e12), peers, lambda *_, **__: 40.0, backend)
        report = Report("Some card", rig.ceilings, as_json)
        run_parts(rig, choose_parts(ops, [model]), report)
        return report

    return run_on
