import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from agentsched.llm.engine import Engine
from agentsched.llm.engine.prefilling import Prefiller
from agentsched.llm.handover import Recipe
from agentsched.llm.hub import DEFAULT_MODEL, fetch_model

WORDS = 96
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,  # Large enough that every token of the context sways the output.
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads that spin for each other make small models a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Saves a random model whose tokenizer writes token 7 as "w7", so that text shows the tokens."""

    def save(kind="llama", generation=None, **settings):
        folder = tmp_path_factory.mktemp(kind)
        torch.manual_seed(0)
        sizes = SIZES | settings
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
        model.generation_config.update(**generation or {})
        model.save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny()


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(fetch_model(DEFAULT_MODEL))


@pytest.fixture(scope="session")
def prefiller():
    """Makes caches for an engine, with that engine's own copy of the model."""
    return lambda engine, **recipe: Prefiller(engine.model, Recipe(engine.model.size(), **recipe))


@pytest.fixture(scope="session")
def drain():
    """Runs prompts to their replies, `gap` steps apart, and checks the engine's promises at each step."""

    def run(engine: Engine, prompts, gap=0, caches=()):
        due, replies, texts, counts = list(enumerate(prompts)), {}, {}, {}
        caches = dict(enumerate(caches))
        engine.forget()  # Or a run would be compared with what the one before it left in the cache.
        for now in range(10_000):
            while due and due[0][0] * gap <= now:
                id, prompt = due.pop(0)
                engine.add(id, prompt, caches.get(id))
            if not (due or engine.busy):
                break
            was_busy, step = engine.busy, engine.step()
            assert bool(step.progress) == was_busy
            assert engine.kv_used <= engine.info.kv_tokens and len(step.progress) <= engine.info.max_seqs
            for entry in step.progress:
                assert entry.error is None and entry.id not in replies
                assert (step.kind == "decode") == (counts.get(entry.id, 0) > 0 or bool(caches.get(entry.id)))
                counts[entry.id] = entry.tokens
                texts[entry.id] = texts.get(entry.id, "") + entry.text
                if entry.reply:
                    assert (entry.reply.text, entry.reply.output_tokens) == (texts[entry.id], entry.tokens)
                    replies[entry.id] = entry.reply
        assert engine.kv_used == 0
        return [replies[id] for id in range(len(prompts))]

    return run
