# Each target first does whatever set-up is still missing: see tools/prepare.py.
# Pass options with ARGS, as in `make train ARGS="--download --epochs 10"`.

PYTHON ?= python3

.PHONY: train docs test test-long test-models test-portability test-plugins test-windows

train:
	@$(PYTHON) tools/prepare.py train
	.venv/bin/portanet train mnist $(ARGS)

docs:
	@$(PYTHON) tools/prepare.py docs
	.venv/bin/python tools/build_docs.py

test:
	@$(PYTHON) tools/prepare.py test
	.venv/bin/python -m pytest -q -n auto -m "not long and not portability" $(ARGS)

test-long:
	@$(PYTHON) tools/prepare.py test
	.venv/bin/python -m pytest -q -n auto --dist worksteal -m long $(ARGS)

test-models:
	@$(PYTHON) tools/prepare.py test
	.venv/bin/python -m pytest tests/models/real_models.py -k "distilgpt2 or resnet18" $(ARGS)

test-plugins:
	plugins/check $(PYTHON) $(ARGS)

test-windows:
	tools/under-wine $(PYTHON) $(ARGS)

test-portability:
	@$(PYTHON) tools/prepare.py portability
	.venv/bin/python -m pytest -n auto --dist worksteal \
		tests/engines/opencl/test_portability.py tests/engines/opencl/gpu/test_compilers.py $(ARGS)
