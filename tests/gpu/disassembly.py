"""Reads the machine code of a cubin, through nvdisasm."""

import importlib.metadata
import re
import subprocess


def loops(cubin, folder):
    """The opcodes of each loop: from a label to a branch back to it."""
    (program,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    text = subprocess.run([program, "--print-code", path], capture_output=True, text=True, check=True).stdout
    opcodes, labels, found = [], {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)", line):
            opcodes.append(instruction[1])
            target = re.search(r"\((\.L\w+)\)", line)
            if target and target[1] in labels:
                found.append(opcodes[labels[target[1]] :])
    return found


def innermost_with(opcode, cubin, folder):
    return min((loop for loop in loops(cubin, folder) if opcode in loop), key=len)
