-- The stream KEYS[1] lists the stripes of keys that have changed.
-- With ARGV[1] = 'add', adds the stripe ARGV[2]. Otherwise replies with the stripes of at most
-- ARGV[3] entries after the id ARGV[2], preceded by the id of the last of them.
if ARGV[1] == 'add' then
  -- A full server accepts PEXPIRE, and then the rest of the script. The log's length is bounded.
  redis.call('PEXPIRE', KEYS[1], '60000')
  redis.call('XADD', KEYS[1], 'MAXLEN', '~', '4096', '*', 's', ARGV[2])
  return redis.call('PEXPIRE', KEYS[1], '60000')
end
local last, stripes = ARGV[2], {}
for index, entry in ipairs(redis.call('XRANGE', KEYS[1], '(' .. last, '+', 'COUNT', ARGV[3])) do
  last, stripes[index] = entry[1], entry[2][2]
end
return { last, stripes }
