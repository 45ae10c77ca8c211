"""vLLM's weights from a bucket. docs/weights.md has the settings."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from .._client import Client
from .._errors import ArgumentError
from ..safetensors import iter_model


class KanteleLoader(BaseModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self._client_settings = dict(load_config.model_loader_extra_config or {})
        self._url = self._client_settings.pop("url", None)
        if not self._url:
            raise ArgumentError('the load format kantele needs --model-loader-extra-config \'{"url": "s3://..."}\'')

    def download_model(self, model_config: ModelConfig) -> None:
        """Has nothing to do, since no weights are kept on the machine."""

    def get_all_weights(self, model_config: ModelConfig, model: Any) -> Iterator[tuple[str, Any]]:
        with Client(**self._client_settings) as client:
            yield from iter_model(self._url, "pt", client=client)

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load_weights(self.get_all_weights(model_config, model))
