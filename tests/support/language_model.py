"""A language model that is small enough for GRPO to train in a test."""

import json
from pathlib import Path

COMMANDS = ["mkdir -p /app/reports; touch /app/reports/today.txt", "echo $((6 * 7))"]


def save_tiny_model(output_directory):
    """Save a random model whose only outputs are a bash call of each of COMMANDS, and EOS."""
    import torch
    import transformers
    import trl
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    byte_tokenizer = Tokenizer(
        models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, [])
    )
    byte_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_tokenizer.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.chat_template = (
        Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
    ).read_text()
    calls = [
        json.dumps({"name": "bash", "arguments": {"command": command}}) for command in COMMANDS
    ]
    tokenizer.add_tokens(call_tokens := [f"<tool_call>\n{call}\n</tool_call>" for call in calls])
    allowed_ids = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(call_tokens)}
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.suppress_tokens = sorted(set(range(len(tokenizer))) - allowed_ids)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return str(output_directory)
