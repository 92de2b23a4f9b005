"""Published models, unmodified, beside PyTorch on the CPU. It downloads them, so pytest runs it only when named."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

DEVICE = "portanet"
SENTENCES = ["A cat sat on the mat.", "Radeons and Arcs can train networks too, given the right software."]

pytestmark = pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])


def on_device(model, is_compiled):
    moved = copy.deepcopy(model).to(DEVICE)
    if is_compiled:
        torch.compiler.reset()
        moved.forward = torch.compile(moved.forward, backend="portanet")
    return moved


def moved(inputs):
    return {name: each.to(DEVICE) for name, each in inputs.items()}


def test_minilm(is_compiled):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        found = on_device(model, is_compiled)(**moved(inputs)).last_hidden_state
        assert_close(found.cpu(), model(**inputs).last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name, is_compiled):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.randn((2, 3, 224, 224), generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        found = on_device(model, is_compiled)(pixels.to(DEVICE)).logits
        assert_close(found.cpu(), model(pixels).logits, atol=1e-3, rtol=1e-4)


def test_whisper(is_compiled):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    time = torch.arange(32_000) / 16_000
    chirp = (torch.sin(2 * torch.pi * 200 * time * (1 + time)) * torch.sin(9 * time)).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "language": "en"}
    found = on_device(model, is_compiled).generate(features.to(DEVICE), **settings)
    assert found.tolist() == model.generate(features, **settings).tolist()


def test_smollm2(is_compiled):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    found = on_device(model, is_compiled).generate(**moved(inputs), max_new_tokens=8, do_sample=False)
    assert found.tolist() == model.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()


def assert_same_losses(model, is_compiled, loss_of, inputs, lr):
    def losses(model, inputs):
        optimizer, found = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr), []
        for _ in range(4):
            optimizer.zero_grad()
            (loss := loss_of(model, inputs)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            found.append(loss.item())
        return found

    found = losses(on_device(model.eval(), is_compiled), moved(inputs))  # `eval` turns dropout off
    expected = losses(model, inputs)
    assert expected[-1] < 0.99 * expected[0]
    assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("has_adapters", [False, True], ids=["whole", "lora"])
def test_fine_tuning_distilbert(has_adapters, is_compiled):
    import peft

    name = "distilbert/distilbert-base-uncased"
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"]))
    inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    inputs = {**inputs, "labels": torch.tensor([0, 1])}
    assert_same_losses(model, is_compiled, lambda model, inputs: model(**inputs).loss, inputs, lr=5e-5)


def test_training_a_unet(is_compiled):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(16, block_out_channels=(32, 32), layers_per_block=1, norm_num_groups=8, **blocks)
    inputs = {"noisy": torch.randn(2, 3, 16, 16), "steps": torch.tensor([10, 500]), "noise": torch.randn(2, 3, 16, 16)}

    def loss_of(model, inputs):
        return torch.nn.functional.mse_loss(model(inputs["noisy"], inputs["steps"]).sample, inputs["noise"])

    assert_same_losses(model, is_compiled, loss_of, inputs, lr=3e-4)
