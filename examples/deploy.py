"""Run an exported base-station scheme on measured values, with onnxruntime and NumPy alone.

v2xlab export v2xnet-bs --scenario paper-priority --out model.onnx
python examples/deploy.py model
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

vehicle, station = (
    onnxruntime.InferenceSession(f"{sys.argv[1]}.{half}.onnx") for half in ("vehicle", "station")
)

# One slot of four links on four bands. A row is what one vehicle measures.
own_db = np.array([[78, 85, 91, 80], [88, 76, 83, 90], [95, 92, 84, 97], [81, 86, 88, 74]])
bs_db = np.array(
    [[108, 101, 99, 104], [97, 112, 103, 100], [105, 99, 115, 101], [98, 96, 102, 109]]
)
uplink_dbm = np.array([[-99, -71, -80, -75], [-68, -96, -77, -83], [-74, -79, -101, -70]])
uplink_dbm = np.vstack([uplink_dbm, [-81, -73, -76, -98]])
measured = {
    "own_loss_db": own_db,
    "loss_to_bs_db": bs_db,
    "uplink_dbm": uplink_dbm,
    "interference_dbm": uplink_dbm + 1,
    "incoming_loss_db": np.where(np.eye(4)[..., None], own_db[:, None], 110),
}
measured = {name: values.astype(np.float32) for name, values in measured.items()}
measured |= {"link": np.arange(4, dtype=np.int32), "receiver_sends": np.zeros((4, 4), bool)}

feedback = []
for link in range(4):
    # This runs in the vehicle. A model lists the measurements that its scheme needs.
    inputs = {x.name: measured[x.name][link : link + 1] for x in vehicle.get_inputs()}
    feedback.append(vehicle.run(["feedback"], inputs)[0])

# This runs at the base station, which receives only the feedback.
band, power_mw = station.run(["band", "power_mw"], {"feedback": np.stack(feedback, axis=1)})
for link in range(4):
    print(f"link {link}: band {band[0, link]}, {power_mw[0, link]:.0f} mW")
