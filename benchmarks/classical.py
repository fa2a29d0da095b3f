"""Prints the flash and the instructions of classical models, beside those of emlearn's C.

    python benchmarks/classical.py [--target CPU] [--data NAME ...]

It needs scikit-learn, skl2onnx and emlearn. emlearn's C is built in as a custom operator, so both
sides have the same compiler, flags and emulator. It computes only the label, by a majority of the
trees, where a bundle also gives the probabilities. emlearn has no SVM and no logistic regression.
"""

import argparse
import logging
import re
import shutil
import tempfile
from pathlib import Path

import emlearn
import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import glowbridge

SAMPLES = 16
EMLEARN_FORMS = (("inline", "int16_t"), ("inline", "float"), ("loadable", "int16_t"))


def emlearn_bundle(forest, method: str, ctype: str, target: str) -> glowbridge.Bundle:
    count = forest.n_features_in_
    code = emlearn.convert(forest, method=method, dtype=ctype).save(name="forest")
    code += f"\nvoid predict(const {ctype} *x, int32_t *y) {{ *y = forest_predict(x, {count}); }}"
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "emlearn" : 1]>'
        f"net ({ctype.removesuffix('_t')}[1,{count}] x) => (int32[1] y) "
        "{ y = emlearn.predict(x) }"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for header in Path(emlearn.includedir).glob("*.h"):
            shutil.copy(header, folder)
        (folder / "forest.c").write_text(code)
        for file in folder.iterdir():  # Only headers in quotes are looked for beside the source.
            file.write_text(re.sub(r"<(eml_\w+\.h)>", r'"\1"', file.read_text()))
        custom = {"emlearn.predict": folder / "forest.c"}
        return glowbridge.compile(model, custom_op=custom, target=target, verify=False)


def print_row(
    data: str, name: str, bundle: glowbridge.Bundle, x: np.ndarray, y: np.ndarray
) -> None:
    tensor = bundle.manifest.inputs[0]
    calls = [{tensor.name: row[None].astype(tensor.dtype)} for row in x]
    instructions = np.mean([bundle._count_instructions(call) for call in calls[:SAMPLES]])
    same = np.mean(np.concatenate([next(iter(bundle.run(call).values())) for call in calls]) == y)
    figures = f"{bundle.manifest.memory.flash:,} | {instructions:,.0f} | {same:.1%}"
    print(f"| {data} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="cortex-m4")
    parser.add_argument("--data", nargs="+", default=["iris", "breast_cancer", "digits"])
    arguments = parser.parse_args()
    logging.getLogger("glowbridge").setLevel(logging.ERROR)
    print("| Data | Model | Flash | Instructions | Labels as in scikit-learn |")
    print("| --- | --- | ---: | ---: | ---: |")
    for data in arguments.data:
        x, y = getattr(datasets, f"load_{data}")(return_X_y=True)
        train, test, y, _ = train_test_split(x.astype(np.float32), y, random_state=0)
        forest = RandomForestClassifier(10, random_state=0).fit(train, y)
        for method, ctype in EMLEARN_FORMS:
            bundle = emlearn_bundle(forest, method, ctype, arguments.target)
            print_row(data, f"forest, emlearn {method} {ctype}", bundle, test, forest.predict(test))
        for name, model in (
            ("forest", forest),
            ("SVM", make_pipeline(StandardScaler(), SVC())),
            ("logistic regression", make_pipeline(StandardScaler(), LogisticRegression())),
        ):
            exported = to_onnx(model.fit(train, y), train[:1])
            bundle = glowbridge.compile(exported, target=arguments.target)
            print_row(data, name, bundle, test, model.predict(test))
            if bundle.manifest.plan.tradeoffs:
                less = bundle.manifest.memory.flash - 1
                bundle = glowbridge.compile(exported, target=arguments.target, max_flash=less)
                print_row(data, f"{name} as tables", bundle, test, model.predict(test))


if __name__ == "__main__":
    main()
