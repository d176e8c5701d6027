"""The instruction sets that the kernels compile for, and how each multiplies bytes.

All else in a kernel is plain vector code, which LLVM fits to any of them.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import add

from llvmlite import ir

from slotwise.llama.kernels.vectors import INT8, INT16, INT32, Pointer, Value, call, pinned, splat

_AVX2 = ("avx2", "fma", "f16c", "bmi", "popcnt")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    # As LLVM names them.
    features: tuple[str, ...]
    # The floats in one register, and how many registers there are.
    lanes: int
    registers: int
    # The instruction that adds four products of an unsigned and a signed byte to each lane.
    vnni: str | None = None

    @property
    def panel_rows(self) -> int:
        """The rows of weights that are multiplied together, one in each lane of two registers."""
        return 2 * self.lanes

    def dots(
        self,
        words: Sequence[Callable[[], Value]],
        bits: int,
        tokens: Sequence[Pointer],
        starts: Sequence[Value],
    ) -> list[Value]:
        """For each token, its start plus the dot product of its bytes with each row's.

        Each word is fetched when it is due. A lane of it has a row's next four weights, a byte each, of which `bits` are in use.
        They are unsigned, except for those of 8 bits where there is no VNNI.
        """
        totals = list(starts)
        # AVX2 sums pairs of products in 16 bits, which hold only so many before they overflow.
        run = max(1, 32767 // (2 * 127 * (2**bits - 1)))
        pairs: dict[int, Value] = {}
        for step, fetch in enumerate(words, 1):
            weights = fetch()
            for index, token in enumerate(tokens):
                inputs = splat(token[step - 1], self.panel_rows)
                if self.vnni:
                    totals[index] = _pinned(self.add_products, totals[index], weights, inputs)
                    continue
                products = _by_register(_signed_pairs if bits == 8 else _pairs, weights, inputs)
                if index in pairs:
                    products = _pinned(add, pairs.pop(index), products)
                if step % run and step < len(words):
                    pairs[index] = products
                else:
                    totals[index] = _pinned(add, totals[index], _by_register(_widen, products))
        return totals

    def add_products(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """VNNI's instruction, on one register."""
        assert self.vnni
        return call(self.vnni, total.code.type, total, unsigned.view(INT8), signed.view(INT8))


AVX512_VNNI = InstructionSet(
    "AVX-512 VNNI",
    (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    lanes=16,
    registers=32,
    vnni="llvm.x86.avx512.vpdpbusd.512",
)
AVX_VNNI = InstructionSet(
    "AVX-VNNI", (*_AVX2, "avxvnni"), lanes=8, registers=16, vnni="llvm.x86.avx512.vpdpbusd.256"
)
AVX2 = InstructionSet("AVX2", _AVX2, lanes=8, registers=16)
# The fastest first.
INSTRUCTION_SETS = (AVX512_VNNI, AVX_VNNI, AVX2)


def runnable(features: Collection[str]) -> list[InstructionSet]:
    return [isa for isa in INSTRUCTION_SETS if all(name in features for name in isa.features)]


def _by_register(instruction: Callable[..., Value], *panels: Value) -> Value:
    """An instruction takes one register, and a panel's vector is two."""
    low, high = (
        instruction(*(v.pick(range(n * v.lanes // 2, (n + 1) * v.lanes // 2)) for v in panels))
        for n in (0, 1)
    )
    return low.pick(range(2 * low.lanes), high)


def _pinned(instruction: Callable[..., Value], *panels: Value) -> Value:
    return _by_register(lambda *registers: pinned(instruction(*registers)), *panels)


def _pairs(unsigned: Value, signed: Value) -> Value:
    shape = ir.VectorType(INT16, 16)
    return call("llvm.x86.avx2.pmadd.ub.sw", shape, unsigned.view(INT8), signed.view(INT8))


def _signed_pairs(weights: Value, inputs: Value) -> Value:
    """Unsigned weights of 8 bits would overflow, so the inputs take the weights' signs."""
    signs, shape = weights.view(INT8), ir.VectorType(INT8, 32)
    magnitudes, flipped = (
        call("llvm.x86.avx2.psign.b", shape, bytes_.view(INT8), signs)
        for bytes_ in (weights, inputs)
    )
    return _pairs(magnitudes, flipped)


def _widen(pairs: Value) -> Value:
    ones = splat(1, pairs.lanes).to(INT16)
    return call("llvm.x86.avx2.pmadd.wd", ir.VectorType(INT32, 8), pairs, ones)
