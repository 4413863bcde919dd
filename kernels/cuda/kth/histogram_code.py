"""Block-wide steps of radix select."""

from numba import cuda

from minphi.kernels.compile.aliases import Builder, Integers, Jitted, NumbaType, Pointer, Value
from minphi.kernels.compile.cuda_toolchain import device, primitive, types
from minphi.kernels.cuda.instructions_code import ALL_LANES
from minphi.kernels.cuda.kth.schedule import DIGIT_BITS
from minphi.kernels.cuda.primitives_code import warp_total

int32 = types.int32
BINS = 1 << DIGIT_BITS
# A block's notes. After each warp's total come the bits that have been seen set, and seen clear,
# in any candidate; then what `choose_bin` found.
ONES, ZEROS, BIN, BELOW, INSIDE, SEEN_ONES, SEEN_ZEROS, NOTES = range(32, 40)


@primitive(lambda key, *_: types.Integer.from_bitwidth(key.bitwidth, signed=False)(key, key, key))
def digit_of(builder: Builder, key: Value, base: Value, shift: Value) -> Value:
    """(key - base) >> shift, unsigned and at the key's width: huge for a key below `base`."""
    return builder.lshr(builder.sub(key, base), shift)


def bin_chooser(count_type: NumbaType, threads: int) -> Jitted:
    share = BINS // threads

    @device
    def choose_bin(histogram: Pointer, notes: Pointer, rank: int) -> None:
        """Notes the bin that holds `rank`, with the counts below and inside it. Clears the bins."""
        thread = cuda.threadIdx.x & (threads - 1)
        first, lane, own = thread * share, thread & 31, count_type(0)
        # Each thread starts at a different place in its bins, to avoid bank conflicts.
        for j in range(share):
            own = count_type(own + histogram[first + ((j + (first >> 5)) & (share - 1))])
        through = own
        for level in range(5):
            other = cuda.shfl_up_sync(ALL_LANES, through, 1 << level)
            if lane >= 1 << level:
                through = count_type(through + other)
        if lane == 31:
            notes[thread >> 5] = through
        cuda.syncthreads()
        earlier_warps = count_type(notes[lane] if lane < thread >> 5 else 0)
        below = count_type(warp_total(earlier_warps) + through - own)
        if below <= count_type(rank) < count_type(below + own):
            chosen = int32(first)
            while count_type(below + histogram[chosen]) <= count_type(rank):
                below, chosen = count_type(below + histogram[chosen]), int32(chosen + 1)
            notes[BIN], notes[BELOW], notes[INSIDE] = chosen, below, histogram[chosen]
            notes[SEEN_ONES], notes[SEEN_ZEROS] = notes[ONES], notes[ZEROS]
            notes[ONES] = notes[ZEROS] = 0
        for j in range(share):
            histogram[first + ((j + (first >> 5)) & (share - 1))] = 0
        cuda.syncthreads()

    return choose_bin


@device
def narrowed(state: Integers, notes: Pointer) -> Integers:
    """The state of the search, as `radix_code` lays it out, within the chosen bin."""
    base, key_bits, first, index_bits, rank, _ = state
    if key_bits:
        key_bits = max(key_bits - DIGIT_BITS, 0)
        base += notes[BIN] << key_bits
        ones, zeros = notes[SEEN_ONES], notes[SEEN_ZEROS]
        varying = types.int64(64 - cuda.clz(ones & zeros))
        if ones | zeros and varying < key_bits:
            base, key_bits = ones >> varying << varying, varying
    else:
        index_bits = max(index_bits - DIGIT_BITS, 0)
        first += notes[BIN] << index_bits
    return base, key_bits, first, index_bits, rank - notes[BELOW], notes[INSIDE]


def index_at_rank(candidates: Pointer, count: int, rank: int) -> int:
    """Of (key, index) pairs, the index at `rank`, in one lane of the block; -1 in the others."""
    found, mine = -1, int32(cuda.threadIdx.x >> 5)
    while mine < int32(count):
        key, index = candidates[2 * mine], candidates[2 * mine + 1]
        other, before = int32(cuda.laneid), int32(0)
        while other < int32(count):
            other_key, other_index = candidates[2 * other], candidates[2 * other + 1]
            if (other_key < key) | ((other_key == key) & (other_index < index)):
                before = int32(before + 1)
            other = int32(other + 32)
        if warp_total(before) == rank and cuda.laneid == 0:
            found = index
        mine = int32(mine + (cuda.blockDim.x >> 5))
    return found
