messages = custom_target(
  'messages',
  input: 'polyak.proto',
  output: ['polyak.pb-c.c', 'polyak.pb-c.h'],
  command: [protoc, '--proto_path', '@CURRENT_SOURCE_DIR@', '--c_out', '@OUTDIR@', '@INPUT@'],
)

proto_needs = [needed['jansson'], needed['libprotobuf-c'], needed['libzmq'], libm, threads]
proto_needs += needed['libxxhash'].partial_dependency(compile_args: true, includes: true)
proto_lib = static_library(
  'proto',
  files(
    'averages.c',
    'convert.c',
    'digest.c',
    'dtype.c',
    'events.c',
    'file.c',
    'finite.c',
    'host.c',
    'ipc.c',
    'jsonx.c',
    'keys.c',
    'layout.c',
    'ledger.c',
    'local.c',
    'pieces.c',
    'placement.c',
    'rule.c',
    'safetensors.c',
    'saved.c',
    'schedule.c',
    'source.c',
    'state_dir.c',
    'status.c',
    'tensor_file.c',
    'text.c',
    'wire.c',
  ),
  messages,
  include_directories: root,
  dependencies: proto_needs,
  pic: true,
)
proto = declare_dependency(
  link_with: proto_lib,
  sources: messages[1],
  include_directories: root,
  dependencies: proto_needs,
)
