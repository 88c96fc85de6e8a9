"""Other programs' folders of models, laid out as those programs write them."""

import hashlib
import json


def add_to_ollama(store, name, **files):
    """Write a manifest at HOST/NAMESPACE/MODEL/TAG, with a layer for each kind of file."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    layers = []
    for kind, path in files.items():
        digest = hashlib.sha256(data := path.read_bytes()).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        layers.append({"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return manifest
