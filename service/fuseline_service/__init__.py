"""The Fuseline service and its command line. Its interface is HTTP: it exports no names."""

import os as _os

# Every process of the service starts by importing this package, and so before ONNX Runtime.
_os.environ["ORT_DISABLE_TELEMETRY"] = "1"
