"""Compares a three-turn conversation with a chat bundle's C++ program against transformers.

    python benchmarks/chat.py BUNDLE_FOLDER [MODEL]

The bundle is what `glowbridge compile MODEL` makes. MODEL is SmolLM2-135M-Instruct by default.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

import glowbridge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "And of Germany?", "Which of the two is larger?"]
TOKENS = 64


def with_transformers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0]
        reply = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        yield reply


def with_program(folder):
    """Builds the bundle's own program, and returns what it prints and the seconds that it takes."""
    program = f"{glowbridge.load(folder).manifest.name}_main"
    with tempfile.TemporaryDirectory() as build:
        for arguments in (
            ["-S", folder, "-B", build, f"-DPython_EXECUTABLE={sys.executable}"],
            ["--build", build, "--target", program],
        ):
            subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
        command = [Path(build, program), "--max-tokens", str(TOKENS), "--temperature", "0"]
        start = time.perf_counter()
        printed = subprocess.check_output(command, input="\n".join(QUESTIONS).encode())
        return printed.decode(), time.perf_counter() - start


def main(folder, name=MODEL):
    printed, seconds = with_program(folder)
    replies = list(with_transformers(name))
    for question, reply in zip(QUESTIONS, replies, strict=True):
        print(f"> {question}\n{reply}")
    if printed != "".join(f"{reply}\n" for reply in replies):
        sys.exit(f"the program's replies differ:\n{printed}")
    print(f"The program gives the same replies, in {seconds:.1f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
