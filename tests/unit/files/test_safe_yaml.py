"""The size-limited YAML loader."""

import yaml

from trimtab.files.safe_yaml import load_documents


def test_yaml_loader_matches_pyyaml():
    text = "base: &b {x: 1, y: [no, 1.5, ~, '2', 0x10, 250m]}\nown:\n  <<: *b\n  x: |\n    text\nnone:\nnumber: !!str 3"
    assert [document.content for document in load_documents(text, "file")] == [yaml.safe_load(text)]
