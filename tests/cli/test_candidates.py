import json


def test_create_declares_attributes_and_vectors(run_command):
    options = "--window 1h --policy thompson --attributes section,price:number,embedding:4 --context user:3"
    created = json.loads(run_command(f"create news {options} --json")[1])
    assert created["attributes"] == {"section": "category", "price": "number", "embedding": 4}
    assert (created["arms"], created["context"]) == ([], {"user": 3})
    assert "candidates" in run_command("list")[1]
    assert "Each request gives its own candidates" in run_command("retire-arm news derby")[1]


def test_create_needs_either_arms_or_candidates(run_command):
    assert "--attributes" in run_command("create news --window 1h")[2][0]
    assert "not both" in run_command("create news --window 1h --candidates --arms a,b")[2][0]
    assert "for candidates" in run_command("create news --window 1h --policy thompson --candidates")[1]
