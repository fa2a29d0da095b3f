"""The emulated Cortex-M cores fault on the unaligned accesses that the hardware faults on."""

import numpy as np
import pytest
from support import small_models
from support.embedded import compiled, needs_emulator, plant_entry_point

import glowbridge
from glowbridge.core.errors import BundleError
from glowbridge.pipeline import verify_existing_bundle

# For each instruction, the alignment that Armv7-M needs of the address in r2.
SINGLE = {"ldr r0, [r2]": 1, "str r0, [r2]": 1, "ldrh r0, [r2]": 1, "strh r0, [r2]": 1}
MULTIPLE = {"ldm r2!, {r0, r1}": 4, "stm r2!, {r0, r1}": 4}
WIDE = {
    "ldrd r0, r1, [r2]": 4,
    "strd r0, r1, [r2, #8]!": 4,
    "ldrd r0, r1, [r2], #-8": 4,
    "ldm.w r2, {r0, r1}": 4,
    "mov r12, r2; stmdb r12, {r0, r1}": 4,
    "vldr s0, [r2, #-4]": 4,
    "vstr d0, [r2]": 4,
    "vldm r2!, {s0-s1}": 4,
    "vstmdb r2!, {s0-s1}": 4,
    "ldrex r0, [r2]": 4,
    "ldrexh r0, [r2]": 2,
    "ldrexb r0, [r2]": 1,
    "cmp r2, r2; it eq; ldrdeq r0, r1, [r2]": 4,
    "cmp r2, r2; it ne; ldrdne r0, r1, [r2]": 1,
    "vmov s0, s1, r0, r2": 1,
}
STORE_EXCLUSIVE = {"strex r1, r0, [r2]": 4, "strexh r1, r0, [r2]": 2}
ORDERED = {"lda r0, [r2]": 4, "stlh r0, [r2]": 2, "ldab r0, [r2]": 1}
CORES = {
    "cortex-m0plus": {code: 2 if "rh" in code else 4 for code in SINGLE} | MULTIPLE,
    "cortex-m4": SINGLE | MULTIPLE | WIDE | STORE_EXCLUSIVE,
    "cortex-m7": SINGLE | MULTIPLE | WIDE | STORE_EXCLUSIVE,
    "cortex-m33": SINGLE | MULTIPLE | WIDE | STORE_EXCLUSIVE | ORDERED,
}


def plant_accesses(folder, instructions):
    """The input's first element picks the instruction, and its second the offset from a word."""
    cases = "".join(
        f'case {index}: __asm__ volatile("mov r2, %0; {code}" :: "r"(at) '
        ': "r0", "r1", "r2", "r12", "cc", "memory"); break;'
        for index, code in enumerate(instructions)
    )
    plant_entry_point(
        folder,
        "const int32_t *x = (const int32_t *)(m + NET_x); uint8_t *at = a + 16 + x[1];"
        f"switch (x[0]) {{ {cases} }} return 0;",
    )


def faults(bundle, index, offset):
    try:
        bundle.run(x=np.int32([index, offset]))
    except BundleError as error:
        assert "misaligned access" in str(error)
        return True
    return False


def build(folder, target):
    ints = ([2], "int32")
    model = small_models.model_of(
        [small_models.node("Neg", ["x"], ["y"])], {"x": ints}, {"y": ints}
    )
    compiled(model, folder, target, verify=False)


@pytest.mark.parametrize("target", CORES)
def test_each_instruction_faults_exactly_where_it_is_misaligned(tmp_path, target):
    build(tmp_path, target)
    plant_accesses(tmp_path, CORES[target])
    bundle = glowbridge.load(tmp_path)
    for index, (code, alignment) in enumerate(CORES[target].items()):
        found = [offset for offset in range(5) if faults(bundle, index, offset)]
        assert found == [offset for offset in range(5) if offset % alignment], code


@pytest.mark.slow
def test_qemu_agrees_on_each_instruction(tmp_path):
    """QEMU checks alignment by itself, so this tests the table above and the Cortex-M55."""
    needs_emulator("cortex-m55")
    instructions = SINGLE | MULTIPLE | WIDE | ORDERED
    build(tmp_path, "cortex-m55")
    plant_accesses(tmp_path, instructions)
    for index, (code, alignment) in enumerate(instructions.items()):
        for offset in (1, 2):
            assert faults(glowbridge.load(tmp_path), index, offset) == bool(offset % alignment), (
                code
            )


def test_a_misaligned_access_fails_verification(tmp_path):
    compiled(small_models.dense(), tmp_path, "cortex-m4", verify=False)
    plant_entry_point(tmp_path, '__asm__ volatile("vldr s0, [%0]" :: "r"(c + 2)); return 0;')
    verification = verify_existing_bundle(tmp_path)
    assert verification.status == "failed"
    assert "misaligned access" in verification.reason
