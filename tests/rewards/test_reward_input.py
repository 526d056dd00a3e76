"""A reward model gets its input in the form that it was trained on."""

import logging

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ppo_lightning.data.record import Record
from ppo_lightning.data.rows import Row
from tests import tiny
from tests.helpers import formatter_for
from tests.rewards.test_rewards import build, score

PROMPT, COMPLETIONS = "is it a cat", ["yes", "no it is a very dull dog"]


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    tok = tiny.tokenizer("<s> $A </s>", pad="<pad>")
    tok.backend_tokenizer.post_processor = processors.BertProcessing(("</s>", 0), ("<s>", 2))
    tok.cls_token, tok.sep_token = "<s>", "</s>"
    tok.model_input_names = tok.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return tiny.save(tmp_path_factory.mktemp("cross_encoder"), "bert", tok, labels=("relevance",))


@torch.no_grad()
def plain_score(name, *texts):
    inputs = AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt")
    assert inputs.token_type_ids.max() == len(texts) - 1
    return AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.item()


def test_cross_encoder_gets_a_pair_and_the_start_says_so(cross_encoder, model, caplog):
    caplog.set_level(logging.INFO)
    reward = build(kind="model", name=cross_encoder)
    reward.prepare([[Record(Row({}, "here"), PROMPT)]], formatter_for(model()))
    assert "as a pair of texts. To change that, set reward.input" in caplog.text
    expected = [plain_score(cross_encoder, PROMPT, text) for text in COMPLETIONS]
    assert score(reward, COMPLETIONS, PROMPT).total.tolist() == pytest.approx(expected, abs=1e-5)


def test_user_can_ask_for_one_text(cross_encoder):
    given = score(build(kind="model", name=cross_encoder, input="text"), [" yes"], PROMPT).total.item()
    assert given == pytest.approx(plain_score(cross_encoder, f"{PROMPT} yes"), abs=1e-5)
    assert given != pytest.approx(plain_score(cross_encoder, PROMPT, "yes"), abs=1e-3)


@pytest.mark.slow
def test_published_cross_encoder_scores_as_its_authors_use_it():
    name, question = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    answers = ["Berlin has 3,520,031 registered inhabitants.", "I like turtles."]
    given = score(build(kind="model", name=name), answers, question).total.tolist()
    assert given == pytest.approx([plain_score(name, question, answer) for answer in answers], abs=1e-3)
    assert given[0] > 5 > -5 > given[1]
