"""A text model inside transformers' own wrapper with a vision tower."""

from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny import load_oracle


def wrap(folder, model_type, vision_config, stacked_experts=False, **settings):
    """Rewrites the folder, and returns the wrapper as transformers reads it from there."""
    text = load_oracle(folder)
    settings = {"tie_word_embeddings": text.config.tie_word_embeddings} | settings
    config = AutoConfig.for_model(
        model_type, text_config=text.config.to_dict(), vision_config=vision_config, **settings
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, save_original_format=not stacked_experts)
    return AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
