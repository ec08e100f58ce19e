// The server's devices.

import { byId, element, errorText, fill, small } from "./elements.js";
import { bytes } from "./numbers.js";

export const showDevices = (devices) => fill(byId("devices"), ...devices.map(deviceView));

function deviceView(device) {
  const state = element("span", { className: device.state === "ready" ? "ready" : "error" }, `● ${device.state}`);
  return element(
    "div",
    { className: "device" },
    element("div", { className: "row spread" }, element("b", {}, device.name), state),
    small(device.description),
    element("progress", { max: device.memoryBudget || 1, value: device.memoryUsed, ariaLabel: "Memory in use" }),
    small(`${bytes(device.memoryUsed)} of ${bytes(device.memoryBudget)} · ${device.models.length} resident`),
    small(`${device.running} running · ${device.queued} queued`),
    device.error && errorText(device.error),
  );
}
