"""Writes a model that was trained on pictures, with a processor that scales them as training did."""

import json
from pathlib import Path

from nbmem.models.language.exporter import LanguageExporter
from nbmem.models.language.vision import loading
from nbmem.models.language.vision.processor import VisionProcessor


class VisionExporter(LanguageExporter):
    """Changes only the size in the released processor's files."""

    _processor: VisionProcessor

    def export_beside_adapter(self, folder: Path) -> None:
        super().export_beside_adapter(folder)
        # A processor takes the template from a file of its own, and not from the tokenizer's config.
        has_own = self._model.architecture.has_towers and self.source.local("chat_template.json")
        if self._processor.reads_pictures or has_own:
            (folder / "chat_template.jinja").write_text(self._processor.template.source, encoding="utf-8")
        if not self._processor.reads_pictures:
            return
        pictures = self._processor.pictures
        if pictures.is_made_up:
            pictures.processor.image_processor.save_pretrained(folder)
            (folder / "processor_config.json").write_text(json.dumps(pictures.parts.settings))
        # The image processor's config is a file of its own in older releases, and a part of the processor's in newer.
        for name, part in (("preprocessor_config.json", None), ("processor_config.json", "image_processor")):
            file = folder / name
            config = json.loads(file.read_bytes()) if file.is_file() else {}
            if part in config:
                config[part] = loading.with_size(config[part], pictures.size_settings)
            elif config and part is None:
                config = loading.with_size(config, pictures.size_settings)
            if config:
                file.write_text(json.dumps(config, indent=2))
