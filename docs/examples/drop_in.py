"""Runs piper-tts or RapidOCR on convplan, by replacing one class of ONNX Runtime's.

    pip install piper-tts rapidocr
    python drop_in.py speak voice.onnx "Some text." speech.wav
    python drop_in.py read page.png

The first run answers from ONNX Runtime while convplan compiles. Later runs find the code in the cache.
"""

import sys
import wave

import onnxruntime

import convplan.onnx

# Do this before importing the other library, which may take the class by name.
onnxruntime.InferenceSession = convplan.onnx.Session


def speak(voice_file, text, wav_file):
    from piper import PiperVoice

    voice = PiperVoice.load(voice_file)
    with wave.open(wav_file, "wb") as speech:
        voice.synthesize_wav(text, speech)
    print(voice.session.explain().splitlines()[0])


def read(image_file):
    from rapidocr import RapidOCR

    for line in RapidOCR()(image_file).txts or ():
        print(line)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speak", voice_file, text, wav_file]:
            speak(voice_file, text, wav_file)
        case ["read", image_file]:
            read(image_file)
        case _:
            sys.exit(__doc__)
