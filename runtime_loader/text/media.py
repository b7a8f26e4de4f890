"""Finds images, sound and video in a message. Only a checkpoint's text model is loaded, so they are refused."""

from collections.abc import Mapping

_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}


def media_refusal(message: Mapping[str, object]) -> str | None:
    """Why the message can't be answered, if it has media as a part of its content or under a key of their own."""
    parts = (part for value in message.values() if isinstance(value, list) for part in value)
    names = [part.get("type") or next(iter(part), None) for part in parts if isinstance(part, Mapping)]
    for name in (*names, *(key for key, value in message.items() if value)):
        for word, medium in _MEDIA.items():
            if isinstance(name, str) and word in name.removesuffix("s").split("_"):
                return f"has {medium} ({name[:40]!r}), and mpkc runs only a model's text part. Send text alone"
    return None
