// anywidget drops every message to a widget whose module took over 2 s to load, as it can in a busy page.
// Such a widget is handed to the plain widget model's listener, and asks for the state that it missed.
async function keepListening(model) {
  const widget = await model.widget_manager?.get_model?.(model.get("own_id"));
  try {
    await widget?._handle_comm_msg?.({ content: { data: { method: "none" } } });
  } catch {
    const plain = Object.getPrototypeOf(Object.getPrototypeOf(widget));
    widget.comm.on_msg(plain._handle_comm_msg.bind(widget));
    widget.comm.send({ method: "request_state" });
  }
}

